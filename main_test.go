package colony_test

import (
	"flag"
	"fmt"
	"log/slog"
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/colonymq/colony/internal/testbed"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, so more run at once than there are cores. A
	// -parallel flag is parsed later, and wins.
	_ = flag.Set("test.parallel", "12")
	slog.SetDefault(slog.New(slog.DiscardHandler)) // NewService takes no logger

	testbed.Main(m, nil)

	if err := goleak.Find(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
