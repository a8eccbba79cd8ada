"""From what the user gives as data to labelled images."""
