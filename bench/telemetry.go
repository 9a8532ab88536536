package main

import (
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/trace"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonyotel"
)

// observer records all metrics and one trace in a hundred, and exports nothing. It is nil unless the row asks for it.
func (t *trial) observer() colony.Observer {
	if !t.telemetry {
		return nil
	}
	return colonyotel.New(
		colonyotel.WithMeterProvider(metric.NewMeterProvider(metric.WithReader(metric.NewManualReader()))),
		colonyotel.WithTracerProvider(trace.NewTracerProvider(trace.WithSampler(trace.ParentBased(trace.TraceIDRatioBased(0.01))))))
}
