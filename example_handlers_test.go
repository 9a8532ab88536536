package colony_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony"
)

// A batch runs when it is full, or half a second after its first event.
func ExampleService_HandleBatch() {
	open, stop := startNSQ()
	defer stop()
	shop, inserts := open("shop", "1"), make(chan int, 3)
	check(open("warehouse", "1").HandleBatch("click", 100, time.Second/2, func(_ context.Context, clicks []colony.Message) error {
		inserts <- len(clicks) // one INSERT for all of them
		return nil
	}, colony.Concurrency(1)))

	clicks := make([]colony.Message, 250)
	for i := range clicks {
		clicks[i] = shop.NewMessage("click", nil)
	}
	check(shop.Publish(ctx, clicks...))
	fmt.Println(<-inserts, <-inserts, <-inserts)
	// Output: 100 100 50
}

func ExampleService_Unhandle() {
	open, stop := startNSQ()
	defer stop()
	pantry, cook := open("pantry", "1"), open("cook", "1")
	check(pantry.Handle("sugar", func(context.Context, colony.Message) ([]byte, error) { return []byte("1 kg"), nil }))

	check(pantry.Unhandle(ctx, "sugar"))

	_, err := cook.Call(ctx, colony.Message{ContentType: "sugar"})
	fmt.Println(errors.Is(err, colony.ErrNoResponders))
	// Output: true
}

// The handler chooses when its event runs again, as an HTTP server's Retry-After asks.
func ExampleRetryAfter() {
	open, stop := startNSQ()
	defer stop()
	mailer, sent := open("mailer", "1"), make(chan int)
	check(mailer.Handle("mail", func(_ context.Context, m colony.Message) ([]byte, error) {
		if m.Attempt == 1 {
			return nil, colony.RetryAfter(errors.New("429 Too Many Requests"), time.Millisecond)
		}
		sent <- m.Attempt
		return nil, nil
	}))

	check(mailer.Publish(ctx, mailer.NewMessage("mail", nil)))
	fmt.Println("sent at attempt", <-sent)
	// Output: sent at attempt 2
}

// A run that takes too long is a failed attempt.
func ExampleTimeout() {
	open, stop := startNSQ()
	defer stop()
	mailer := open("mailer", "1")
	check(mailer.Handle("mail", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		<-ctx.Done() // the mail server does not answer
		return nil, ctx.Err()
	}, colony.Timeout(10*time.Millisecond), colony.Retry(1, 0)))
	check(mailer.Publish(ctx, mailer.NewMessage("mail", nil)))

	check(mailer.Consume(colony.DeadLetters("mailer", "mail"), func(letters <-chan colony.Message) error {
		fmt.Println((<-letters).Header[colony.HeaderReason])
		return nil
	}))
	// Output: the handler ran for longer than its time limit of 10ms: context deadline exceeded
}

func ExampleOnJSON() {
	open, stop := startNSQ()
	defer stop()
	type Order struct{ Item string }
	items := make(chan string)
	check(open("mailer", "1").Handle("order", colony.OnJSON(func(_ context.Context, o Order) error {
		items <- o.Item
		return nil
	})))

	check(colony.PublishJSON(ctx, open("shop", "1"), "order", Order{"honey"}))
	fmt.Println(<-items)
	// Output: honey
}

func ExamplePublishJSON() {
	open, stop := startNSQ()
	defer stop()
	check(colony.PublishJSON(ctx, open("shop", "1"), "stock", map[string]int{"honey": 3}))

	check(open("auditor", "1").Consume("stock", func(stock <-chan colony.Message) error {
		fmt.Printf("%s\n", (<-stock).Payload)
		return nil
	}))
	// Output: {"honey":3}
}

func ExampleMessageFrom() {
	open, stop := startNSQ()
	defer stop()
	check(open("greeter", "1").Handle("greet", colony.JSON(func(ctx context.Context, greeting string) (string, error) {
		m, _ := colony.MessageFrom(ctx)
		return greeting + ", " + m.FromName, nil
	})))

	fmt.Println(colony.CallJSON[string](ctx, open("ant", "1"), "greet", "hello"))
	// Output: hello, ant <nil>
}
