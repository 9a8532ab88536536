package colony_test

import "fmt"

func ExampleCache_DeletePrefix() {
	open, stop := startNSQ()
	defer stop()
	one, two := open("shop", "1").Cache(), open("shop", "2").Cache()

	keys := []string{"user:7:name", "user:7:cart", "user:8:name"}
	for _, key := range keys {
		check(one.Set(ctx, key, []byte("…"), 0))
	}
	check(one.DeletePrefix(ctx, "user:7:"))

	for _, key := range keys {
		_, found, err := two.Get(ctx, key)
		check(err)
		fmt.Println(key, found)
	}
	// Output:
	// user:7:name false
	// user:7:cart false
	// user:8:name true
}
