package main

import (
	_ "embed"
	"errors"
	"fmt"
	"html/template"
	"log"
	"net/http"
	"unicode/utf8"

	"github.com/colonymq/colony"
)

//go:embed pages.html
var pagesHTML string

var templates = template.Must(template.New("pages").Parse(pagesHTML))

func (f front) pages() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", http.RedirectHandler("/home", http.StatusFound))
	mux.HandleFunc("GET /home", func(w http.ResponseWriter, r *http.Request) {
		patterns, err := f.patterns(r.Context())
		render(w, "home", patterns, err)
	})
	mux.Handle("GET /cache-store", f.cachePage(cacheStore, "key", "value"))
	mux.Handle("GET /cache-load", f.cachePage(cacheLoad, "key"))
	return mux
}

func (f front) cachePage(contentType string, parameters ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		for _, name := range parameters {
			if !query.Has(name) {
				http.Error(w, fmt.Sprintf("the parameter %q is missing", name), http.StatusBadRequest)
				return
			}
			if !utf8.ValidString(query.Get(name)) { // JSON would change it
				http.Error(w, fmt.Sprintf("the parameter %q is not UTF-8", name), http.StatusBadRequest)
				return
			}
		}
		e, err := f.cache(r.Context(), contentType, "", entry{Key: query.Get("key"), Value: query.Get("value")})
		render(w, contentType, e, err)
	}
}

func render(w http.ResponseWriter, page string, data any, err error) {
	switch {
	case errors.Is(err, colony.ErrTooLarge):
		http.Error(w, err.Error(), http.StatusRequestEntityTooLarge)
	case err != nil:
		http.Error(w, err.Error(), http.StatusBadGateway)
	default:
		w.Header().Set("Cache-Control", "no-store") // each visit asks the replicas again
		if err := templates.ExecuteTemplate(w, page, data); err != nil {
			log.Print(err)
		}
	}
}
