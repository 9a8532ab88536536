package main

import (
	"bytes"
	"errors"
	"fmt"
	"html"
	"math"
	"os"
	"slices"
)

// The chart paints its own background, because an image cannot know the colour of the page that shows it.
const chartStyle = `<style>
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --grid: #d8dee4; --ahead: #2f7fd8; --behind: #d9730d }
@media (prefers-color-scheme: dark) { svg { --paper: #0d1117; --ink: #e6edf3; --faint: #9198a1; --grid: #30363d } }
text { font: 13px system-ui, sans-serif; fill: var(--ink, #1f2328) }
.title { font-size: 15px; font-weight: 600 }
.faint { font-size: 11px; fill: var(--faint, #59636e) }
.paper { fill: var(--paper, #fff) }
.grid { stroke: var(--grid, #d8dee4) }
.level { stroke: var(--faint, #59636e) }
.ahead { fill: var(--ahead, #2f7fd8) }
.behind { fill: var(--behind, #d9730d) }
.target { stroke: var(--ink, #1f2328); stroke-width: 2 }
</style>
`

// shown is a ratio that a logarithmic scale has room for, even if colony answered nothing.
func shown(o outcome) float64 { return max(o.ratio(), 0.1) }

// writeChart draws each ratio as a bar that starts at 1x. The scale is logarithmic, since the ratios span
// orders of magnitude.
func writeChart(file string, outcomes []outcome) error {
	outcomes = slices.DeleteFunc(slices.Clone(outcomes), func(o outcome) bool { return !o.compared() })
	if len(outcomes) == 0 {
		return errors.New("-chart: no row has a ratio")
	}
	const width, left, right, top, pitch = 820, 290, 730, 64, 36
	bottom := top + pitch*len(outcomes)
	low, high := 0.5, 2.0
	for _, o := range outcomes {
		low, high = min(low, shown(o)), max(high, o.ratio(), o.target)
	}
	x := func(ratio float64) float64 { return left + (right-left)*math.Log(ratio/low)/math.Log(high/low) }

	var svg bytes.Buffer
	text := func(class, anchor string, x float64, y int, s string) {
		fmt.Fprintf(&svg, `<text class="%s" text-anchor="%s" x="%.1f" y="%d">%s</text>`+"\n", class, anchor, x, y, html.EscapeString(s))
	}
	upright := func(class string, x float64, y1, y2 int) {
		fmt.Fprintf(&svg, `<path class="%s" d="M%.1f %dV%d"/>`+"\n", class, x, y1, y2)
	}
	const title = "colony's throughput as a multiple of its peer's"
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" role="img" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d">`+"\n", width, bottom+32)
	fmt.Fprintf(&svg, "<title>%s</title>\n%s", title, chartStyle)
	svg.WriteString(`<rect class="paper" width="100%" height="100%" rx="6"/>` + "\n")
	text("title", "start", 16, 28, title)
	text("faint", "start", 16, 46, "Logarithmic scale. Right of 1x, colony is faster. A tick marks the target.")

	for _, tick := range []float64{0.01, 0.03, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000} {
		if low <= tick && tick <= high {
			upright("grid", x(tick), top, bottom)
			text("faint", "middle", x(tick), bottom+16, fmt.Sprintf("%gx", tick))
		}
	}
	upright("level", x(1), top, bottom)
	for i, o := range outcomes {
		y, class := top+pitch*i, "ahead"
		if o.ratio() < 1 {
			class = "behind"
		}
		from, to := x(min(shown(o), 1)), x(max(o.ratio(), 1))
		text("work", "start", 16, y+16, o.title)
		text("faint", "start", 16, y+29, "against "+o.against)
		fmt.Fprintf(&svg, `<rect class="%s" x="%.1f" y="%d" width="%.1f" height="16"/>`+"\n", class, from, y+10, max(to-from, 1))
		if o.target > 0 {
			upright("target", x(o.target), y+6, y+30)
		}
		text("ratio", "start", max(to, x(max(o.target, 1)))+8, y+23, digits(o.ratio())+"x")
	}
	svg.WriteString("</svg>\n")
	return os.WriteFile(file, svg.Bytes(), 0o644)
}
