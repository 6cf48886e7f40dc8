"""Scores very many images into one file, in a job that can be stopped and resumed."""
