package colony_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/embedded"
)

var ctx = context.Background()

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// startNSQ runs NSQ inside this process. It returns a function that opens a
// service on it, and one that stops everything.
func startNSQ() (open func(name, id string) *colony.Service, stop func()) {
	cluster, err := embedded.Start(embedded.Config{})
	check(err)
	var services []*colony.Service
	open = func(name, id string) *colony.Service {
		s, err := colony.Open(ctx, colony.Config{Name: name, ID: id, Lookupd: []string{cluster.Lookupd()}})
		check(err)
		services = append(services, s)
		return s
	}
	return open, func() {
		for _, s := range services {
			check(s.Shutdown(ctx))
		}
		check(cluster.Close())
	}
}

func Example() {
	ctx := context.Background()
	cluster, err := embedded.Start(embedded.Config{}) // or use your own NSQ
	check(err)
	defer cluster.Close()

	s, err := colony.Open(ctx, colony.Config{Name: "greeter", Lookupd: []string{cluster.Lookupd()}})
	check(err)
	defer func() { check(s.Shutdown(ctx)) }()

	check(s.Handle("greet", func(_ context.Context, m colony.Message) ([]byte, error) {
		return fmt.Appendf(nil, "hello, %s", m.Payload), nil
	}))

	response, err := s.Call(ctx, s.NewMessage("greet", []byte("ant")))
	check(err)
	fmt.Printf("%s\n", response.Payload)
	// Output: hello, ant
}

// An event waits for its first subscriber.
func ExampleService_Publish() {
	open, stop := startNSQ()
	defer stop()
	shop, mailer := open("shop", "1"), open("mailer", "1")

	order := shop.NewMessage("orders", []byte("3 kg of sugar"))
	order.Header = map[string]string{"customer": "ant"}
	check(shop.Publish(ctx, order))

	mails := make(chan string)
	check(mailer.Handle("orders", func(_ context.Context, m colony.Message) ([]byte, error) {
		mails <- fmt.Sprintf("%s ordered %s from %s", m.Header["customer"], m.Payload, m.FromName)
		return nil, nil
	}))
	fmt.Println(<-mails)
	// Output: ant ordered 3 kg of sugar from shop
}

// ToName and ToID pick one instance.
func ExampleService_Call_direct() {
	open, stop := startNSQ()
	defer stop()
	for _, id := range []string{"north", "south"} {
		check(open("anthill", id).Handle("status", func(context.Context, colony.Message) ([]byte, error) {
			return []byte(id + " is fine"), nil
		}))
	}
	queen := open("queen", "1")

	response, err := queen.Call(ctx, colony.Message{ContentType: "status", ToName: "anthill", ToID: "south"})
	check(err)
	fmt.Printf("%s\n", response.Payload)

	_, err = queen.Call(ctx, colony.Message{ContentType: "status", ToName: "anthill", ToID: "west"})
	fmt.Println(errors.Is(err, colony.ErrNoResponders))
	// Output:
	// south is fine
	// true
}

// Every replica gets the request, and Gather ends when all have answered.
func ExampleBroadcast() {
	open, stop := startNSQ()
	defer stop()
	for _, id := range []string{"north", "south", "east"} {
		check(open("anthill", id).Handle("roll-call", func(context.Context, colony.Message) ([]byte, error) {
			return []byte("here"), nil
		}, colony.Broadcast()))
	}

	for m, err := range open("queen", "1").Gather(ctx, colony.Message{ContentType: "roll-call"}) {
		check(err)
		fmt.Printf("%s: %s\n", m.FromID, m.Payload)
	}
	// Unordered output:
	// north: here
	// south: here
	// east: here
}

// A handler streams by publishing responses before it returns.
func ExampleService_Gather() {
	open, stop := startNSQ()
	defer stop()
	splitter, client := open("splitter", "1"), open("client", "1")
	check(splitter.Handle("split", func(ctx context.Context, m colony.Message) ([]byte, error) {
		for word := range bytes.FieldsSeq(m.Payload) {
			if err := splitter.Publish(ctx, splitter.NewResponse(m, "word", word)); err != nil {
				return nil, err
			}
		}
		return nil, nil
	}))

	for m, err := range client.Gather(ctx, client.NewMessage("split", []byte("one by one"))) {
		check(err)
		fmt.Printf("%s\n", m.Payload)
	}
	// Output:
	// one
	// by
	// one
}

func ExampleService_Consume() {
	open, stop := startNSQ()
	defer stop()
	anthill, anteater := open("anthill", "1"), open("anteater", "1")
	check(anthill.Emit(anthill.NewMessage("ants", []byte("a red ant"))))

	check(anteater.Consume("ants", func(ants <-chan colony.Message) error {
		ant := <-ants // a service would range over the channel, until Shutdown
		fmt.Printf("ate %s from the %s\n", ant.Payload, ant.FromName)
		return nil
	}))
	// Output: ate a red ant from the anthill
}

// A request waits for its responder, which may answer more than once.
func ExampleService_Request() {
	open, stop := startNSQ()
	defer stop()
	anteater, badger := open("anteater", "1"), open("badger", "1")

	done := make(chan struct{})
	check(anteater.Request(anteater.NewMessage("bees", nil), func(responses <-chan colony.Message) error {
		defer close(done)
		for range 2 {
			fmt.Printf("%s\n", (<-responses).Payload)
		}
		return nil
	}))

	check(badger.Consume("bees", func(bees <-chan colony.Message) error {
		bee := <-bees
		return badger.Publish(ctx, badger.NewResponse(bee, "thanks", []byte("yum")), badger.NewResponse(bee, "thanks", []byte("more")))
	}))
	<-done
	// Output:
	// yum
	// more
}

func ExampleJSON() {
	open, stop := startNSQ()
	defer stop()
	type Box struct{ Width, Height int }
	check(open("geometry", "1").Handle("area", colony.JSON(func(_ context.Context, b Box) (int, error) {
		return b.Width * b.Height, nil
	})))

	fmt.Println(colony.CallJSON[int](ctx, open("client", "1"), "area", Box{6, 7}))
	// Output: 42 <nil>
}

func ExampleError() {
	open, stop := startNSQ()
	defer stop()
	check(open("pantry", "1").Handle("take", func(_ context.Context, m colony.Message) ([]byte, error) {
		return nil, &colony.Error{Code: "not_found", Text: "no " + string(m.Payload)}
	}))

	_, err := open("cook", "1").Call(ctx, colony.Message{ContentType: "take", Payload: []byte("honey")})
	if e, ok := errors.AsType[*colony.Error](err); ok {
		fmt.Println(e.Code, "-", e.Text)
	}
	// Output: not_found - no honey
}

// Middleware is a function from one Func to another.
func ExampleFunc_middleware() {
	open, stop := startNSQ()
	defer stop()
	logged := func(next colony.Func) colony.Func {
		return func(ctx context.Context, m colony.Message) ([]byte, error) {
			fmt.Println(m.FromName, "asks for", m.ContentType)
			return next(ctx, m)
		}
	}
	check(open("pantry", "1").Handle("sugar", logged(func(context.Context, colony.Message) ([]byte, error) {
		return []byte("1 kg"), nil
	})))

	_, err := open("cook", "1").Call(ctx, colony.Message{ContentType: "sugar"})
	check(err)
	// Output: cook asks for sugar
}

func ExampleService_Members() {
	open, stop := startNSQ()
	defer stop()
	check(open("anthill", "north").Announce("ants"))

	for _, m := range open("queen", "1").Members() {
		fmt.Println(m.Name, m.ID, m.Announces)
	}
	// Output:
	// anthill north [ants]
	// queen 1 []
}

// An event that fails on every attempt is kept, with the reason.
func ExampleDeadLetters() {
	open, stop := startNSQ()
	defer stop()
	mailer, admin := open("mailer", "1"), open("admin", "1")
	check(mailer.Handle("mail", func(context.Context, colony.Message) ([]byte, error) {
		return nil, errors.New("mailbox full")
	}, colony.Retry(3, time.Millisecond)))
	check(admin.Publish(ctx, admin.NewMessage("mail", []byte("dear ant"))))

	check(admin.Consume(colony.DeadLetters("mailer", "mail"), func(letters <-chan colony.Message) error {
		m := <-letters
		fmt.Printf("%q after %s attempts: %s\n", m.Payload, m.Header[colony.HeaderAttempts], m.Header[colony.HeaderReason])
		return nil
	}))
	// Output: "dear ant" after 3 attempts: mailbox full
}

// The replicas of a service share one cache.
func ExampleCache() {
	open, stop := startNSQ()
	defer stop()
	north, south := open("anthill", "north"), open("anthill", "south")

	check(north.Cache().Set(ctx, "queen", []byte("Formica"), time.Hour))

	value, ok, err := south.Cache().Get(ctx, "queen")
	check(err)
	fmt.Println(string(value), ok)
	// Output: Formica true
}

func ExampleCache_Fetch() {
	open, stop := startNSQ()
	defer stop()
	load := func(context.Context) ([]byte, error) {
		fmt.Println("counting")
		return []byte("7,000 ants"), nil
	}

	for _, s := range []*colony.Service{open("census", "1"), open("census", "2")} {
		value, err := s.Cache().Fetch(ctx, "population", time.Hour, load)
		check(err)
		fmt.Printf("%s\n", value)
	}
	// Output:
	// counting
	// 7,000 ants
	// 7,000 ants
}

// With CacheKey and CacheTTL, the answering service remembers its response.
func ExampleService_Call_cached() {
	open, stop := startNSQ()
	defer stop()
	prices, client := open("prices", "1"), open("client", "1")
	check(prices.Handle("price", func(context.Context, colony.Message) ([]byte, error) {
		return []byte("3 crumbs"), nil
	}))
	ask := func() {
		m, err := client.Call(ctx, colony.Message{ContentType: "price", CacheKey: "sugar", CacheTTL: time.Hour})
		check(err)
		fmt.Printf("%s, cached: %v\n", m.Payload, m.CacheHit)
	}

	ask()
	ask()
	check(prices.Invalidate(ctx, "price", "sugar"))
	ask()
	// Output:
	// 3 crumbs, cached: false
	// 3 crumbs, cached: true
	// 3 crumbs, cached: false
}
