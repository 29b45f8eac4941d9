"""Prometheus's route."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from slackwater.app.front import METRICS_PATH
from slackwater.app.gateway import Gateway

router = APIRouter(tags=["Health"])


@router.get(METRICS_PATH, response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(request: Request) -> Response:
    """Prometheus's text format. It takes the admin key, or the `metrics_key` setting, which opens nothing else."""
    gateway: Gateway = request.state.gateway
    return Response(gateway.sync.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
