"""The base class of methods that wrap one other method."""

from typing import Any, Self

from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, Method, apply_method
from forecomb.engine.quantile_pooling import QuantilePooling


class MethodWrapper(Method):
    """Forward every member of `Method` to `inner`.

    A subclass overrides `transform_history` to change what `inner` learns from, and `combine_rows` to change
    the result of both `apply` and `replay`.
    """

    @property
    def inner(self) -> Method:
        raise NotImplementedError

    def replace_inner(self, inner: Method) -> Self:
        raise NotImplementedError

    def transform_history(self, history: Panel) -> Panel:
        return history

    def combine_rows(self, state: Any, rows: Panel, arrivals: Panel | None) -> Blend:
        return apply_method(self.inner, state, rows, arrivals)

    @property
    def learns(self) -> bool:
        return self.inner.learns

    @property
    def needs_forecasts(self) -> bool:
        return self.inner.needs_forecasts

    @property
    def combines_quantiles(self) -> bool:
        return self.inner.combines_quantiles

    @property
    def ignores_ranks_in_reports(self) -> bool:
        return self.inner.ignores_ranks_in_reports

    @property
    def quantile_pooling(self) -> QuantilePooling:
        return self.inner.quantile_pooling

    @property
    def target_level(self) -> float | None:
        return self.inner.target_level

    @property
    def estimates_mean(self) -> bool:
        return self.inner.estimates_mean

    def tune(self, history: Panel) -> Method:
        return self.replace_inner(self.inner.tune(self.transform_history(history)))

    def fit(self, history: Panel) -> Any:
        return self.inner.fit(self.transform_history(history))

    def update(self, state: Any, new_rows: Panel) -> Any:
        return self.inner.update(state, self.transform_history(new_rows))

    def apply(self, state: Any, rows: Panel) -> Blend:
        return self.combine_rows(state, rows, None)

    def replay(self, state: Any, rows: Panel, arrivals: Panel) -> Blend:
        return self.combine_rows(state, rows, self.transform_history(arrivals))

    def constrain_blend(self, blend: Blend, rows: Panel) -> Blend:
        return self.inner.constrain_blend(blend, rows)
