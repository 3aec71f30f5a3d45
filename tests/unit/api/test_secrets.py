import pytest

from mptj_api import secrets

NAMES = ["HF_TOKEN", "DB_PASS", "PROXY_AUTH", "WANDB_APIKEY", "AZURE_STORAGE_CONNECTION_STRING"]


@pytest.mark.parametrize("name", [*NAMES, "aws_secret_access_key", f"{secrets.COPY_PREFIX}0_PLACE"])
def test_a_variable_that_is_named_like_a_secret_is_hidden(name):
    assert secrets.hide("not-purple-walrus-2", {name: "purple-walrus\n"}) == "not-***-2"


@pytest.mark.parametrize("name", ["TOKENIZERS_PARALLELISM", "PATH", "HF_HOME"])
def test_other_variables_are_left(name):
    assert secrets.hide("purple-walrus", {name: "purple-walrus"}) == "purple-walrus"


def test_a_short_secret_is_hidden_where_it_stands_alone():
    environment = {"DB_PASS": "hunt", "USE_AUTH": "yes", "MAX_TOKENS": "4096"}
    assert secrets.hide("yes, 4096 hunters: 'hunt'", environment) == "yes, 4096 hunters: '***'"
