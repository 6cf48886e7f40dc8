"""Ships the top-level `configs/` folder inside the package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["classifier", "classifier.*"]), "classifier.configs"],
    package_dir={"classifier.configs": "configs"},
    package_data={
        "classifier": ["py.typed"],
        "classifier.reports": ["*.html", "*.js", "*.css"],
        "classifier.workflows.label": ["page/*"],
        "classifier.configs": ["*.yaml", "*.json"],
    },
)
