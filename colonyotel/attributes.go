package colonyotel

import (
	"context"
	"errors"
	"strings"

	"go.opentelemetry.io/otel/attribute"

	"github.com/colonymq/colony"
)

const (
	serviceKey = attribute.Key("colony.service")
	attemptKey = attribute.Key("colony.attempt")
)

// serviceAttributes are on every span and metric.
func serviceAttributes(service, contentType string) []attribute.KeyValue {
	attrs := []attribute.KeyValue{systemKey.String("nsq"), serviceKey.String(text(service))}
	if contentType != "" {
		attrs = append(attrs, destinationKey.String(text(contentType)))
	}
	return attrs
}

// operationAttributes have few enough values for a metric.
func operationAttributes(k seriesKey) []attribute.KeyValue {
	attrs := append(serviceAttributes(k.service, k.contentType), operationNameKey.String(string(k.operation)))
	switch group := consumerGroupKey.String(text(k.service)); k.operation {
	case colony.Handling:
		return append(attrs, operationTypeKey.String("process"), group)
	case colony.Consuming:
		return append(attrs, operationTypeKey.String("receive"), group)
	default:
		return append(attrs, operationTypeKey.String("send"))
	}
}

// messageAttributes differ from message to message, and so are for spans only.
func messageAttributes(a colony.Activity) []attribute.KeyValue {
	attrs := []attribute.KeyValue{bodySizeKey.Int(len(a.Message.Payload))}
	if id := a.Message.MessageID; id != "" {
		attrs = append(attrs, messageIDKey.String(text(id)))
	}
	if receives(a.Operation) {
		attrs = append(attrs, attemptKey.Int(a.Message.Attempt))
	}
	return attrs
}

// errorType names the class of an error, with few enough values for a metric.
func errorType(err error) string {
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return "timeout"
	case errors.Is(err, context.Canceled):
		return "canceled"
	case errors.Is(err, colony.ErrNoResponders):
		return "no_responders"
	case errors.Is(err, colony.ErrPaused):
		return "paused"
	case errors.Is(err, colony.ErrResponderLost):
		return "responder_lost"
	case errors.Is(err, colony.ErrTooLarge):
		return "too_large"
	case errors.Is(err, colony.ErrClosed):
		return "closed"
	}
	if e, ok := errors.AsType[*colony.Error](err); ok && e != nil && e.Code != "" {
		return text(e.Code)
	}
	return otherErrorType
}

// text makes a string fit for export. colony's names may hold any bytes, but
// one value that is not UTF-8 can fail a whole batch or scrape.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }
