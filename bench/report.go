package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

// An outcome is a row with its results. A side that did not run has none.
type outcome struct {
	row
	ours, theirs series
	err          error
}

// A series has one side's result for each round.
type series []result

type field func(result) float64

func value(r result) float64      { return r.value }
func p50(r result) float64        { return r.p50 }
func p99(r result) float64        { return r.p99 }
func allocs(r result) float64     { return r.allocs }
func peakMemory(r result) float64 { return r.peakMemory }
func copiesFor(r result) float64  { return r.copiesFor }

func (s series) quantile(f field, q float64) float64 {
	var values []float64
	for _, r := range s {
		values = append(values, f(r))
	}
	slices.Sort(values)
	return quantile(values, q)
}

func (s series) median(f field) float64 { return s.quantile(f, 0.5) }

// summary is the median value and its spread.
func (s series) summary(format func(float64) string) string {
	if len(s) == 0 {
		return none
	}
	spread := (s.quantile(value, 1) - s.quantile(value, 0)) / 2 / s.median(value)
	if len(s) == 1 || math.IsNaN(spread) {
		return format(s.median(value))
	}
	return fmt.Sprintf("%s ±%.0f%%", format(s.median(value)), 100*spread)
}

func (o outcome) isCost() bool   { return o.unit != "" }
func (o outcome) compared() bool { return len(o.ours) > 0 && len(o.theirs) > 0 }
func (o outcome) ratio() float64 { return o.ours.median(value) / o.theirs.median(value) }

const none, met, missed = "–", "yes", "**no**"

func (o outcome) verdict() string {
	switch {
	case o.err != nil:
		return "**failed**"
	case o.maxMemory > 0 && o.ours.quantile(peakMemory, 1) > o.maxMemory:
		return missed + " (memory)"
	case o.maxMemory > 0 && o.target == 0 && len(o.ours) > 0:
		return met
	case o.target == 0 || len(o.ours) == 0 || !o.isCost() && !o.compared():
		return none
	case o.isCost() && o.ours.median(value) > o.target, !o.isCost() && o.ratio() < cmp.Or(o.minimum, o.target):
		return missed
	case o.tail && o.ours.median(p99) > o.theirs.median(p99), o.maxP99 > 0 && o.ours.median(p99) >= float64(o.maxP99):
		return missed + " (p99)"
	case !o.isCost() && o.ratio() < o.target:
		return "the minimum"
	}
	return met
}

// format writes a value in the row's unit.
func (o outcome) format(v float64) string {
	if o.isCost() {
		return digits(v) + o.unit
	}
	return scaled(v, "", "k", "M") + "/s"
}

func (o outcome) goal() string {
	switch {
	case o.maxMemory > 0:
		return fmt.Sprintf("under %g MiB", o.maxMemory/MiB)
	case o.target == 0:
		return none
	case o.isCost():
		return fmt.Sprintf("≤ %g%s", o.target, o.unit)
	case o.tail:
		return fmt.Sprintf("%gx, p99 no worse", o.target)
	case o.maxP99 > 0:
		return fmt.Sprintf("%gx, p99 under %v", o.target, o.maxP99)
	case o.minimum > 0:
		return fmt.Sprintf("%gx; at least %gx", o.target, o.minimum)
	}
	return fmt.Sprintf("%gx", o.target)
}

func (o outcome) progress() string {
	if o.err != nil {
		return o.err.Error()
	}
	return fmt.Sprintf("colony %-18s peer %s", o.ours.summary(o.format), o.theirs.summary(o.format))
}

// both shows a field's median for colony and for the peer.
func (o outcome) both(f field, format func(float64) string) string {
	cells := []string{none, none}
	for i, s := range []series{o.ours, o.theirs} {
		if v := s.median(f); v > 0 {
			cells[i] = format(v)
		}
	}
	return strings.Join(cells, " / ")
}

func (o outcome) cells() []string {
	name, title, ours := "`"+o.name+"`", o.title, o.ours.summary(o.format)
	if o.isCost() {
		return []string{name, title, ours, o.goal(), o.verdict()}
	}
	if peak := o.ours.quantile(peakMemory, 1); peak > 0 {
		ours += fmt.Sprintf(", peak memory %s MiB", digits(peak/MiB))
	}
	if longest := o.ours.quantile(copiesFor, 1); longest > 0 {
		ours += ", copies gone " + latency(longest) + " later"
	}
	ratio := none
	if o.compared() {
		ratio = digits(o.ratio()) + "x"
	}
	allocations := o.both(allocs, func(v float64) string { return fmt.Sprintf("%.1f", v) })
	if o.maxAllocs > 0 && math.Round(10*o.ours.median(allocs)) > 10*o.maxAllocs {
		allocations += fmt.Sprintf(" (**over %g**)", o.maxAllocs)
	}
	return []string{name, title, o.against, ours, o.theirs.summary(o.format), ratio, o.goal(), o.verdict(),
		o.both(p50, latency), o.both(p99, latency), allocations}
}

func report(w io.Writer, outcomes []outcome) {
	fmt.Fprintf(w, "%s, %s/%s, %d cores. Medians of %d rounds of %v (slow rows: 3 at most); ± is half their range.\n",
		runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0), *rounds, *duration)
	fmt.Fprintln(w, "Payloads are 128 bytes unless stated. Pairs are colony / peer. An event's latency includes its queueing.")

	line := func(cells []string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }
	var last []string
	for _, o := range outcomes {
		heading := []string{"Row", "Work", "Peer", "colony", "Peer's rate", "Ratio", "Target", "Met", "p50", "p99", "Allocs/op"}
		if o.isCost() {
			heading = []string{"Row", "Cost", "colony", "Target", "Met"}
		}
		if !slices.Equal(heading, last) {
			fmt.Fprintln(w)
			line(heading)
			line(slices.Repeat([]string{"---"}, len(heading)))
			last = heading
		}
		line(o.cells())
	}
}

func latency(ns float64) string { return scaled(ns, " ns", " µs", " ms", " s") }

// scaled picks among units that are each a thousand times the one before.
func scaled(v float64, units ...string) string {
	for v >= 999.5 && len(units) > 1 {
		v, units = v/1000, units[1:]
	}
	return digits(v) + units[0]
}

// digits keeps about three of them.
func digits(v float64) string {
	decimals := 0
	for limit := 99.95; v < limit && decimals < 2; limit /= 10 {
		decimals++
	}
	return strconv.FormatFloat(v, 'f', decimals, 64)
}
