package colonyotel

import "go.opentelemetry.io/otel/attribute"

// These names are those of OpenTelemetry's semantic conventions, in the version
// that schemaURL names. They are written out because each semconv package exists
// only in the releases of OpenTelemetry that followed it, so importing one would
// force applications to upgrade.
const (
	schemaURL = "https://opentelemetry.io/schemas/1.45.0"

	systemKey        = attribute.Key("messaging.system.name")
	destinationKey   = attribute.Key("messaging.destination.name")
	operationNameKey = attribute.Key("messaging.operation.name")
	operationTypeKey = attribute.Key("messaging.operation.type")
	consumerGroupKey = attribute.Key("messaging.consumer.group.name")
	messageIDKey     = attribute.Key("messaging.message.id")
	bodySizeKey      = attribute.Key("messaging.message.body.size")
	errorTypeKey     = attribute.Key("error.type")

	otherErrorType = "_OTHER"
)
