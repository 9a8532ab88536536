// Package examples holds no code. Each directory below it is a program:
//
//   - messaging: unicast, multicast, their direct forms and the shared cache
//   - cached-query: a request whose answer is computed once
//   - orders: a pipeline with retries, dead letters, deploys and metrics
//   - anthill, anteater and honeybadger: three processes on the channel API
//
// The first three bring their own NSQ. The last three need one, such as that of
// "go run ./cmd/colony up".
//
// Orders is a module of its own, because it alone needs Prometheus. Run it with
// "go -C examples/orders run .".
package examples
