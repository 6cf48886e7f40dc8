"""Defines what a model predicts, with one package for each task in `config.tasks.TASKS`."""
