"""One folder for each method. `registry` lists the learners and rewards."""
