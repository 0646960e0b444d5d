"""Why an answer was given: the heat map, the scores beside their thresholds, and the reasons in plain words."""
