package main

import (
	"context"
	"fmt"
	"strings"
	"unicode"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/ops"
)

type graphCmd struct{}

func (*graphCmd) Help() string {
	return `An arrow leads from each service to the content types that it announces, and from each content type to its consumers. A producer that does not call Announce has no arrow.

Examples:

	colony graph > flow.mmd`
}

func (*graphCmd) Run(ctx context.Context, con *console, conn *connection) error {
	return survey(ctx, conn, ops.Filter{}, func(_ *ops.Client, s *ops.Survey) error {
		if g := newGraph(s.Report()); con.json {
			con.encode(g)
		} else {
			g.mermaid(con)
		}
		return con.flush()
	})
}

type graph struct {
	Nodes []node `json:"nodes"`
	Edges []edge `json:"edges"`

	ids map[[2]string]string // by kind and name
}

type node struct {
	ID       string `json:"id"`
	Kind     string `json:"kind"`
	Name     string `json:"name"`
	Replicas int    `json:"replicas,omitempty"`
}

type edge struct {
	From string `json:"from"`
	To   string `json:"to"`
	Kind string `json:"kind"`
}

// The kinds of node, and those of edge that are not a [delivery].
const (
	serviceNode = "service"
	typeNode    = "content_type"
	announces   = "announces"
	givesUp     = "dead letters"
)

func newGraph(r ops.Report) *graph {
	g := &graph{Nodes: []node{}, Edges: []edge{}, ids: map[[2]string]string{}}
	for i, s := range r.Services {
		g.node(serviceNode, s.Name)
		g.Nodes[i].Replicas = len(s.Instances)
	}
	for _, s := range r.Services {
		self := g.node(serviceNode, s.Name)
		for _, contentType := range s.Announces {
			g.Edges = append(g.Edges, edge{self, g.node(typeNode, contentType), announces})
		}
		for _, sub := range s.Consumes {
			known := len(g.Nodes)
			source := g.node(typeNode, sub.ContentType)
			if failed, _, ok := names.ParseDeadLetters(sub.ContentType); ok && len(g.Nodes) > known {
				g.Edges = append(g.Edges, edge{g.node(serviceNode, failed), source, givesUp})
			}
			g.Edges = append(g.Edges, edge{source, self, delivery(sub)})
		}
	}
	return g
}

// node returns the ID of a node, which it adds if it is new.
func (g *graph) node(kind, name string) string {
	key := [2]string{kind, name}
	if g.ids[key] == "" {
		g.ids[key] = fmt.Sprint("n", len(g.Nodes)+1)
		g.Nodes = append(g.Nodes, node{ID: g.ids[key], Kind: kind, Name: name})
	}
	return g.ids[key]
}

func (g *graph) mermaid(con *console) {
	con.printf("flowchart LR\n")
	for _, n := range g.Nodes {
		switch name := mermaidText(n.Name); {
		case n.Kind == typeNode:
			con.printf("    %s([\"%s\"])\n", n.ID, name)
		case n.Replicas > 1:
			con.printf("    %s[\"%s ×%d\"]\n", n.ID, name, n.Replicas)
		default:
			con.printf("    %s[\"%s\"]\n", n.ID, name)
		}
	}
	for _, e := range g.Edges {
		arrow := "-.->|" + e.Kind + "|"
		switch e.Kind {
		case announces, "unicast":
			arrow = "-->"
		case "multicast":
			arrow = "==>|multicast|"
		}
		con.printf("    %s %s %s\n", e.From, arrow, e.To)
	}
}

// mermaidText writes as entity codes whatever Mermaid, or the Markdown and HTML
// inside its labels, might take for syntax.
func mermaidText(text string) string {
	var b strings.Builder
	for _, r := range line(text) {
		// Mermaid finds "direction LR" even between quotes.
		inside := b.Len() > 0 && !strings.HasSuffix(b.String(), "direction")
		if unicode.IsLetter(r) || unicode.IsDigit(r) || inside && strings.ContainsRune(" ./-", r) {
			b.WriteRune(r)
		} else {
			fmt.Fprintf(&b, "#%d;", r)
		}
	}
	return b.String()
}
