package apiserver

import (
	"net/http"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/endpoints/request"
)

// withRoomyStack spares a twentieth of a small request. The library runs each on a new goroutine, through some sixty nested
// calls, so Go would double the stack three times and move every frame. The authenticator is the first to be called there.
// Watches are left alone, since thousands of them would keep the room.
func withRoomyStack(next authenticator.Request) authenticator.Request {
	return authenticator.RequestFunc(func(r *http.Request) (*authenticator.Response, bool, error) {
		if info, ok := request.RequestInfoFrom(r.Context()); ok && info.Verb != "watch" {
			growStack(0)
		}
		return next.AuthenticateRequest(r)
	})
}

// growStack has a frame that takes a stack of 32 KiB. The index keeps the compiler from leaving it out.
//
//go:noinline
func growStack(index int) byte {
	var frame [16 << 10]byte
	return frame[index]
}
