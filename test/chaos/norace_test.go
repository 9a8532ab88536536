//go:build unix && !race

package chaos

const defaultEvents = 1_000_000
