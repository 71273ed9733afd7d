package main

import (
	"fmt"
	"html"
	"io"
	"slices"
)

const mib = 1 << 20

// A goal is a figure of which less is better, and the ratio to upstream's that Wherry is meant to reach.
type goal struct {
	name, format string
	budget       float64
	figure       func(figures) float64
}

var idleGoals = []goal{
	{"Idle memory, PSS, without the container engine", "%.0f MiB", 5, func(f figures) float64 { return float64(f.idle.total) / mib }},
	{"Of that, anonymous memory", "%.0f MiB", 6, func(f figures) float64 { return float64(f.idle.anonymous) / mib }},
	{"Idle CPU", "%.2f%% of a core", 10, func(f figures) float64 { return 100 * f.idleCPU }},
	{"Idle disk writes", "%.0f MiB a day", 100, func(f figures) float64 { return f.idleWrites / mib }},
}

var allGoals = slices.Concat(idleGoals, []goal{
	{"Idle agent alone, against kubelet and kube-proxy", "%.0f MiB", 2, func(f figures) float64 { return float64(f.agent.total) / mib }},
	{"Empty data folder to first pod Ready", "%.2f s", 8, func(f figures) float64 { return f.firstPod.Seconds() }},
	{podTrial.label("Pod created to Ready"), "%.2f s", 1.8, func(f figures) float64 { return f.podReady.Seconds() }},
	{deploymentTrial.label("Deployment of 50 created to all Ready"), "%.1f s", 1.4, func(f figures) float64 { return f.deployment.Seconds() }},
	{"Memory with 60 pods, engine included", "%.0f MiB", 1.5, func(f figures) float64 { return float64(f.loaded.total) / mib }},
	{serviceTrial.label("Service created to first connection"), "%.3f s", 10, func(f figures) float64 { return f.service.Seconds() }},
	{writeTrial.label("2,000 ConfigMap writes, 8 clients"), "%.2f s", 1.5, func(f figures) float64 { return f.writes.Seconds() }},
})

// A row is what both systems made of a goal.
type row struct {
	goal
	theirs, ours float64
}

func rows(goals []goal, theirs, ours figures) (rows []row) {
	for _, g := range goals {
		rows = append(rows, row{g, g.figure(theirs), g.figure(ours)})
	}
	return rows
}

func (t trial) label(what string) string { return fmt.Sprintf("%s, median of %d", what, t.rounds) }

func writeTable(out io.Writer, rows []row) {
	fmt.Fprintln(out, "| Figure | Upstream | Wherry | Ratio | Goal |\n|---|---|---|---|---|")
	for _, r := range rows {
		ratio, verdict := fmt.Sprintf("%.2f×", r.theirs/r.ours), "met"
		if r.theirs < r.ours*r.budget {
			verdict = "missed"
		}
		if r.ours == 0 {
			ratio = "none at all"
		}
		fmt.Fprintf(out, "| %s | "+r.format+" | "+r.format+" | %s | %g×, %s |\n", r.name, r.theirs, r.ours, ratio, r.budget, verdict)
	}
}

// writeChart draws a pair of bars for each row, in SVG. The longer of the two has the full width.
func writeChart(out io.Writer, rows []row) {
	const left, width, step = 360, 300, 42
	fmt.Fprintf(out, `<svg xmlns="http://www.w3.org/2000/svg" width="830" height="%d" font-family="sans-serif" font-size="13">`+"\n", step*len(rows)+12)
	fmt.Fprintln(out, `<rect width="100%" height="100%" fill="white"/>`)
	for i, r := range rows {
		top := 10 + i*step
		fmt.Fprintf(out, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", left-10, top+20, html.EscapeString(r.name))
		for j, bar := range []struct {
			name, colour string
			value        float64
		}{{"Upstream", "#b8bec6", r.theirs}, {"Wherry", "#1769aa", r.ours}} {
			length, y := width*bar.value/max(r.theirs, r.ours), top+16*j
			fmt.Fprintf(out, `<rect x="%d" y="%d" width="%.0f" height="14" fill="%s"/><text x="%.0f" y="%d">%s `+r.format+"</text>\n",
				left, y, length, bar.colour, left+length+6, y+12, bar.name, bar.value)
		}
	}
	fmt.Fprintln(out, "</svg>")
}
