"""A scikit-learn model behind HTTP, which answers with intervals and shows their coverage to Prometheus.

    pip install scikit-learn
    python examples/sklearn_service.py
    curl localhost:8000/predict -d '{"id": "order-1", "distance": 4.2, "stops": 3}'
    curl localhost:8000/labels -d '{"id": "order-1", "minutes": 27}'
    curl localhost:8000/metrics

The monitor lives in this process, so it suits one worker. Several share a monitor through `cpmon serve`.
"""

import numpy as np
import prometheus_client
import uvicorn
from pydantic import BaseModel, FiniteFloat, ValidationError
from pydantic_core import to_json
from sklearn.ensemble import HistGradientBoostingRegressor
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import cpmon


class Order(BaseModel):
    id: str
    distance: FiniteFloat
    stops: int


class Delivery(BaseModel):
    id: str
    minutes: FiniteFloat


def deliveries(count, seed):
    """Make up distances and numbers of stops, and the minutes that each delivery took."""
    rng = np.random.default_rng(seed)
    distance, stops = rng.uniform(1, 15, count), rng.integers(0, 6, count)
    return np.column_stack([distance, stops]), 5 + 3 * distance + 2 * stops + rng.normal(0, 0.4 * distance)


def create_app(method="auto"):
    model = HistGradientBoostingRegressor(max_iter=50).fit(*deliveries(3000, seed=0))

    # Calibration takes rows that the model was not trained on.
    features, minutes = deliveries(1000, seed=1)
    monitor = cpmon.Monitor("eta", alpha=0.1, method=method, features="distance,stops", label="minutes")
    distance, stops = features.T
    monitor.calibrate(
        {"prediction": model.predict(features), "distance": distance, "stops": stops, "minutes": minutes}
    )
    registry = prometheus_client.CollectorRegistry()
    registry.register(cpmon.Collector(monitor))

    def answer(order):
        eta = model.predict([[order.distance, order.stops]]).item()
        interval = monitor.predict_one(order.model_dump() | {"prediction": eta})
        return {"minutes": eta, "lower": interval.lower, "upper": interval.upper, "regime": interval.regime}

    async def predict(request: Request):
        answered = await run_in_threadpool(answer, Order.model_validate_json(await request.body()))
        return Response(to_json(answered, inf_nan_mode="strings"), media_type="application/json")

    async def labels(request: Request):
        delivery = Delivery.model_validate_json(await request.body())
        await run_in_threadpool(monitor.observe_one, delivery.id, delivery.minutes)
        return Response(status_code=204)

    def metrics(_: Request):
        return Response(prometheus_client.generate_latest(registry), media_type="text/plain")

    def refuse(_: Request, error):
        return Response(error.json(include_url=False), 422, media_type="application/json")

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/labels", labels, methods=["POST"]),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={ValidationError: refuse})


if __name__ == "__main__":
    uvicorn.run(create_app(), host="127.0.0.1", port=8000)
