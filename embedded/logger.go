package embedded

import (
	"context"
	"log/slog"
	"net"
	"strings"
)

// logger passes NSQ's log lines, which look like "ERROR: text", to slog.
type logger struct{ log *slog.Logger }

func newLogger(log *slog.Logger, server string) logger {
	if log == nil {
		log = slog.New(slog.DiscardHandler)
	}
	return logger{log.With("server", server)}
}

// verbose reports whether NSQ's INFO lines are worth formatting.
func (l logger) verbose() bool { return l.log.Enabled(context.Background(), slog.LevelDebug) }

// Output implements NSQ's Logger.
func (l logger) Output(_ int, line string) error {
	prefix, text, _ := strings.Cut(line, ": ")
	level := slog.LevelDebug
	switch {
	case strings.Contains(text, net.ErrClosed.Error()):
		// NSQ reports the connections that it closed itself as errors.
	case strings.Contains(text, "unexpected UNREGISTER"):
		// nsqd announces in no fixed order that a channel and its topic have gone.
	case prefix == "WARNING":
		level = slog.LevelWarn
	case prefix == "ERROR", prefix == "FATAL":
		level = slog.LevelError
	}
	l.log.Log(context.Background(), level, text)
	return nil
}
