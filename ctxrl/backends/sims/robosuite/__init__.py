"""robosuite's Lift, Can and Square, set up as in robomimic."""
