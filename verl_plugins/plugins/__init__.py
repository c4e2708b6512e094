"""What each plugin needs of a verl job and changes in it, and the plan that follows for one job."""
