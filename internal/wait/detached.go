package wait

import (
	"context"
	"reflect"
)

var withoutCancel = reflect.TypeOf(context.WithoutCancel(context.Background()))

// awaited is the context of [Uncancelled].
type awaited struct{ context.Context }

// IsDetached reports whether a context descends from one of context.WithoutCancel. A timeout
// on top of that hides it from all the methods of a context, so this follows the parents
// that the contexts embed. It is too slow for the path of a message.
func IsDetached(ctx context.Context) bool {
	for v := reflect.Indirect(reflect.ValueOf(ctx)); v.Kind() == reflect.Struct && v.Type() != reflect.TypeFor[awaited](); {
		field, embeds := v.Type().FieldByName("Context")
		if !embeds || !field.Anonymous || field.Type.Kind() != reflect.Interface {
			return v.Type() == withoutCancel
		}
		parent, err := v.FieldByIndexErr(field.Index)
		if err != nil {
			break
		}
		v = reflect.Indirect(parent.Elem())
	}
	return false
}

// Uncancelled is context.WithoutCancel for work that the owner of ctx waits for. The result
// counts as detached only if ctx does.
func Uncancelled(ctx context.Context) context.Context {
	if IsDetached(ctx) {
		return context.WithoutCancel(ctx)
	}
	return awaited{context.WithoutCancel(ctx)}
}
