"""Prints the OpenTelemetry spans and metrics of one turn. It needs opentelemetry-sdk, and no key."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from turnbudget import ContextBuilder
from turnbudget.integrations.opentelemetry import BudgetTelemetry

traces = TracerProvider()
traces.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
metrics = MeterProvider([PeriodicExportingMetricReader(ConsoleMetricExporter())])


def stand_in(messages, model):
    """Answers as a provider's client would."""
    return {"content": "At six.", "usage": {"input_tokens": 8 * len(messages), "output_tokens": 3}}


telemetry = BudgetTelemetry(tracer_provider=traces, meter_provider=metrics)
chat = ContextBuilder(budget=200, policy="auto", on_turn=telemetry).wrap(stand_in, session="depot")
history = [{"role": "user", "content": f"When does gate {number} open?"} for number in range(40)]
with traces.get_tracer("example").start_as_current_span("request"):
    chat(history, model="stand-in")
metrics.shutdown()
