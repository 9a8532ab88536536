//go:build unix && !race

package chaos

// defaultEvents is for each of three tests that run at the same time.
const defaultEvents = 200_000
