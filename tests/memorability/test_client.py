"""Errors that the HTTP client raises."""

import pytest

from memorability import Client, MemorabilityError
from tests.support.servers import LoopbackHttpServer


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [((501, {}, b""), "HTTP 501"), (None, "failed")],
    ids=["status", "closed"],
)
def test_errors_omit_password_of_url(response, expected_message):
    with LoopbackHttpServer() as server:
        server.create_response = lambda *request: response
        host = f"127.0.0.1:{server.server_port}"
        with (
            Client(f"http://user:sesame@{host}", retry_timeout_seconds=0) as client,
            pytest.raises(MemorabilityError, match=expected_message) as error,
        ):
            client.job("a")
    assert host in error.value.message and "sesame" not in error.value.message
