package main

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/ops"
)

// backlogCells writes the counts and ages of ls, and remembers which marks need explaining.
type backlogCells struct {
	now               time.Time
	estimate, atLeast bool
}

func (c *backlogCells) count(n backlog.Count) string {
	mark := ""
	switch n.Precision {
	case backlog.Estimate:
		mark, c.estimate = "~", true
	case backlog.AtLeast:
		mark, c.atLeast = ">=", true
	}
	return mark + strconv.Itoa(n.Events)
}

// dead shows the dead letters, plus the copies that are known to have no original.
func (c *backlogCells) dead(sub *ops.Subscription) string {
	if sub.DeadUnpaired > 0 {
		return fmt.Sprintf("%s+%d", c.count(sub.DeadEvents), sub.DeadUnpaired)
	}
	return c.count(sub.DeadEvents)
}

// age shows for how long the oldest event has waited.
func (c *backlogCells) age(b backlog.Backlog) string {
	switch age := c.now.Sub(b.Since); {
	case b.Waiting.Events == 0:
		return "-"
	case b.Since.IsZero(), b.Waiting.Precision == backlog.AtLeast && age < time.Second:
		return "unknown"
	case b.Waiting.Precision == backlog.AtLeast:
		return ">=" + brief(age)
	default:
		return brief(age)
	}
}

func (c *backlogCells) legend() string {
	var parts []string
	if c.estimate {
		parts = append(parts, "~ marks an estimate.")
	}
	if c.atLeast {
		parts = append(parts, ">= marks a lower bound: NSQ messages that no colony publisher has reported count as one event each.")
	}
	return strings.Join(parts, " ")
}

// brief writes a duration in at most two units.
func brief(d time.Duration) string {
	switch s := int(max(d, 0).Seconds()); {
	case s < 60:
		return fmt.Sprintf("%ds", s)
	case s < 3600:
		return fmt.Sprintf("%dm%02ds", s/60, s%60)
	case s < 86400:
		return fmt.Sprintf("%dh%02dm", s/3600, s/60%60)
	default:
		return fmt.Sprintf("%dd%02dh", s/86400, s/3600%24)
	}
}
