# Stands in for verl's group of that name.
{}
