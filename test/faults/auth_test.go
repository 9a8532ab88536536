package faults

import (
	"context"
	"errors"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

// transient ends the names of what belongs to running instances.
const transient = `\.colony-[0-9a-f]{16}(#ephemeral|\.transient)$`

// reportTopic is a topic that a service can do without.
const reportTopic = `^colony-internal\.reports\.colony-[0-9a-f]{16}$`

func mayPublish(topic string) testbed.Authorization {
	return testbed.Authorization{Topic: topic, Channels: []string{".*"}, Permissions: []string{"publish"}}
}

func maySubscribe(topic, channel string) testbed.Authorization {
	return testbed.Authorization{Topic: topic, Channels: []string{channel}, Permissions: []string{"subscribe"}}
}

// leastPrivilege is what the service "shop" needs to handle "order", publish
// "mail" and use its cache.
func leastPrivilege() map[string]testbed.Authorization {
	const private, dead = `^order\.shop\.private\.colony-[0-9a-f]{16}$`, `^order\.shop\.dead\.colony-[0-9a-f]{16}$`
	return map[string]testbed.Authorization{
		"publish to the roster":      mayPublish(`^roster` + transient),
		"subscribe to the roster":    maySubscribe(`^roster`+transient, transient),
		"publish to inboxes":         mayPublish(`^inbox` + transient),
		"subscribe to its inbox":     maySubscribe(`^inbox`+transient, `^shop`+transient),
		"publish to its cache":       mayPublish(`^shop\.cache` + transient),
		"subscribe to its cache":     maySubscribe(`^shop\.cache`+transient, transient),
		"subscribe to the type":      maySubscribe(`^order$`, `^shop$`),
		"publish its retries":        mayPublish(private),
		"subscribe to its retries":   maySubscribe(private, `^shop$`),
		"publish its dead letters":   mayPublish(dead),
		"publish to the other types": mayPublish(`^mail$`),
	}
}

// guardedWorld gives the secret "shop" some grants, and [secret] all of them.
func guardedWorld(t *testing.T, grants map[string]testbed.Authorization, flags ...string) *world {
	auth := testbed.NewAuthServer(t, map[string][]testbed.Authorization{
		"shop": append(slices.Collect(maps.Values(grants)), mayPublish(reportTopic), maySubscribe(reportTopic, `^reports$`)), secret: testbed.AllowAll(),
	})
	return newWorld(t, 1, append(flags, auth.Flag())...)
}

// runShop starts two replicas, and uses all that [leastPrivilege] allows them.
func runShop(ctx context.Context, w *world, admin *instance, logs *logbook) error {
	var replicas [2]*colony.Service
	for i := range replicas {
		s, err := colony.Open(ctx, colony.Config{Name: "shop", Lookupd: []string{w.lookupd}, AuthSecret: "shop", Logger: logs.logger()})
		if err != nil {
			return err
		}
		defer s.Shutdown(ctx) //nolint:errcheck // ctx may have ended
		if err := s.Handle("order", func(ctx context.Context, m colony.Message) ([]byte, error) {
			if string(m.Payload) == "doomed" {
				return nil, errFlaky
			}
			return nil, nil
		}, colony.Retry(2, 0)); err != nil {
			return err
		}
		replicas[i] = s
	}

	buried, bury := context.WithCancel(ctx)
	defer bury()
	err := errors.Join(
		admin.Handle(colony.DeadLetters("shop", "order"), func(context.Context, colony.Message) ([]byte, error) {
			bury()
			return nil, nil
		}),
		admin.Handle("mail", echo),
		admin.Publish(ctx, event("order", "doomed")),
		replicas[0].Cache().Set(ctx, "key", nil, 0),
	)
	if err != nil {
		return err
	}
	if _, ok, err := replicas[1].Cache().Get(ctx, "key"); !ok {
		return errors.Join(errors.New("a cache miss"), err)
	}
	if _, err := replicas[0].Call(ctx, event("mail", "x")); err != nil {
		return err
	}
	if _, err := admin.Call(ctx, event("order", "x")); err != nil {
		return err
	}
	<-buried.Done()
	return ctx.Err()
}

func TestAServiceWorksWithTheLeastPrivilege(t *testing.T) {
	each(t, queueSizes, func(t *testing.T, flag string) {
		w, logs := guardedWorld(t, leastPrivilege(), flag), new(logbook)
		require.NoError(t, runShop(within(t, patience), w, w.open("admin", withSecret(secret)), logs))
		assert.Empty(t, logs.lines("E_UNAUTHORIZED"))
	})
}

func TestEachMissingPermissionIsReported(t *testing.T) {
	cases := map[string]string{}
	for name := range leastPrivilege() {
		cases["may not "+name] = name
	}
	each(t, cases, func(t *testing.T, missing string) {
		grants := leastPrivilege()
		delete(grants, missing)
		w, logs := guardedWorld(t, grants), new(logbook)
		admin := w.open("admin", withSecret(secret))
		ctx, cancel := context.WithCancel(within(t, patience))
		defer cancel()
		done := background(func() error {
			err := runShop(ctx, w, admin, logs)
			if err != nil {
				logs.logger().Error("the shop failed", "error", err)
			}
			return err
		})

		eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, logs.lines("E_UNAUTHORIZED"), "%q", logs.lines("")) })
		cancel()
		assert.Error(t, receive(t, done))
	})
}

func TestARefusalFailsItsCallerAlone(t *testing.T) {
	t.Parallel()
	w := guardedWorld(t, leastPrivilege())
	shop, admin := w.open("shop", withSecret("shop")), w.open("admin", withSecret(secret))
	shop.handle("order", echo)
	mail := admin.handle("mail", nil)
	admin.handle("payroll", echo)

	allowed := numbered("mail", 100)
	flow := background(func() (err error) {
		for _, m := range allowed {
			err = errors.Join(err, shop.Emit(m))
		}
		return err
	})
	for range 3 {
		_, callErr := shop.Call(t.Context(), event("payroll", "x"))
		for _, err := range []error{callErr, shop.Emit(event("payroll", "x")), shop.Handle("payroll", echo)} {
			require.ErrorContains(t, err, "E_UNAUTHORIZED")
			assert.ErrorContains(t, err, "payroll")
			assert.NotErrorIs(t, err, context.DeadlineExceeded)
		}
	}
	require.NoError(t, receive(t, flow))
	mail.awaitDistinct(len(allowed))
	shop.awaitHealth(true)
	_, err := admin.Call(t.Context(), event("order", "x"))
	assert.NoError(t, err)
}

func TestAMessageIsKeptWhileItsDeadLetterIsRefused(t *testing.T) {
	t.Parallel()
	grants := leastPrivilege()
	delete(grants, "publish its dead letters")
	w := guardedWorld(t, grants)
	shop, admin := w.open("shop", withSecret("shop")), w.open("admin", withSecret(secret))
	shop.handle("order", alwaysFail, colony.Retry(1, 0))
	admin.publish(event("order", "x"))
	eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, shop.log.lines("E_UNAUTHORIZED")) })
	shop.stop()

	letters := admin.handle(colony.DeadLetters("shop", "order"), nil)
	w.open("shop", withSecret(secret)).handle("order", alwaysFail, colony.Retry(1, 0))
	assert.Equal(t, "x", string(letters.await(1)[0].Payload))
}
