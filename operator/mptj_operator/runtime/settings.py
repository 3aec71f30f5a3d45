"""Reading the operator's settings from their file."""

from pathlib import Path

import yaml
from pydantic import ValidationError

from mptj_api.errors import BadInputError
from mptj_operator.config import Config, describe


def load(path: Path) -> Config:
    try:
        return Config.model_validate(yaml.safe_load(path.read_text()))
    except (OSError, yaml.YAMLError) as error:
        raise BadInputError(f"Can't read the settings in {path}: {error}") from None
    except ValidationError as error:
        raise BadInputError(f"Mend the chart's values: {describe(error)}") from None
