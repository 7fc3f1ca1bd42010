"""robosuite's Panda under operational-space control: what LIBERO and robosuite's own tasks share."""

ACTION_CONVENTION = "osc_pose: delta 0.05 m, 0.5 rad; gripper -1 open, +1 closed; 20 Hz"
