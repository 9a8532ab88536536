//go:build unix && !race

package chaos

// defaultEvents is for each of two tests that run at the same time.
const defaultEvents = 500_000
