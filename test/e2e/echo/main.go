// Echo is what the end-to-end tests run behind an Ingress. It speaks HTTP/1.1, plain HTTP/2 and WebSocket,
// and also UDP. Given addresses, it is instead a UDP client of each.
package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"

	"golang.org/x/net/websocket"
)

func main() {
	if len(os.Args) > 1 {
		for _, addr := range os.Args[1:] {
			if err := askUDP(addr); err != nil {
				log.Fatal(err)
			}
		}
		return
	}
	go serveUDP(":8080")
	http.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Seen", r.Method+" "+r.RequestURI)
		fmt.Fprint(w, r.Proto, " ", r.Host, r.RequestURI, " ", r.Header.Get("X-Forwarded-For"), " ", r.Header.Get("X-Forwarded-Proto"))
	})
	http.HandleFunc("/app/stream", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "first")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	http.Handle("/app/socket", websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) }))
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	log.Fatal((&http.Server{Addr: ":8080", Protocols: &protocols}).ListenAndServe())
}
