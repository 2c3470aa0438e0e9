import asyncio
from unittest.mock import Mock

from uvicorn import Config
from uvicorn.server import ServerState

from depthguard.serving.server import _BoundedProtocol


def test_the_request_at_work_learns_that_its_pipeline_was_dropped():
    heard = []

    async def app(scope, receive, send):
        await receive()
        heard.append((await receive())["type"])

    async def drop():
        transport = Mock(get_extra_info=Mock(return_value=None), is_closing=Mock(return_value=False))
        protocol = _BoundedProtocol(Config(app, log_config=None), ServerState(), {})
        protocol.connection_made(transport)
        protocol.data_received(3 * b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
        await asyncio.sleep(0)

        protocol.connection_lost(None)
        await asyncio.wait_for(asyncio.gather(*protocol.tasks), 5)

        transport.write.assert_not_called()

    asyncio.run(drop())

    assert heard == ["http.disconnect"]
