package colonytest

import (
	"io"
	"log/slog"
	"sync"
	"testing"
)

// newLogger returns a logger that writes to t's output until t's clean-up, and
// then drops everything: a goroutine that logs to a finished test panics.
func newLogger(t testing.TB) *slog.Logger {
	w := &testWriter{out: t.Output()}
	t.Cleanup(func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.out = io.Discard
	})
	return slog.New(slog.NewTextHandler(w, nil))
}

type testWriter struct {
	mu  sync.Mutex
	out io.Writer
}

func (w *testWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.out.Write(p)
}
