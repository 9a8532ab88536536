//go:build unix && race

package chaos

// defaultEvents is lower here, since the race detector makes events dear.
const defaultEvents = 50_000
