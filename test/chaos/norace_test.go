//go:build unix && !race

package chaos

// defaultEvents is for each run; two are under way at a time.
const defaultEvents = 200_000
