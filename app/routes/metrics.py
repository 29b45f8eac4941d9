"""Prometheus's route."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from slackwater.app.gateway import Gateway
from slackwater.app.middleware import METRICS_PATH

router = APIRouter(tags=["Health"])


@router.get(METRICS_PATH, response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(request: Request) -> Response:
    """Metrics in Prometheus's text format. It takes the admin key, or `metrics_key`, which works only here."""
    gateway: Gateway = request.state.gateway
    return Response(gateway.sync.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
