"""Declares the `tracking` section, which sends a run to an experiment tracker."""

from urllib.parse import urlsplit

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option


class Tracking(Section):
    """Records the run in an experiment tracker. See [tracking.md](tracking.md)."""

    mlflow: v.Path | None = option(
        None,
        "Where MLflow keeps its runs: a server such as `http://localhost:5000`, a database URI, or "
        "a folder.",
    )
    experiment: str = option("classifier", "The name of the MLflow experiment that gets the run.")

    def check(self) -> None:
        if self.states("experiment") and not self.mlflow:
            raise ConfigError("experiment", "needs tracking.mlflow. Set that, or remove this key.")
        if self.mlflow and "://" in self.mlflow and urlsplit(self.mlflow).password:
            raise ConfigError(
                "mlflow",
                "has a password, which would be stored with the run. Remove it, and set "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or your database's own "
                "variable.",
            )
