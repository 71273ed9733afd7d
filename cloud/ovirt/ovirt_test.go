package ovirt

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"testing"
	"uuid"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/cloudtest"
)

type object = map[string]any

// engine is a fake. A new machine is locked until it has been seen once, and a session lasts for a few calls.
type engine struct {
	cloudtest.Faults
	t        *testing.T
	vms      map[string]object
	sessions int
	calls    int
}

func (e *engine) handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /ovirt-engine/sso/oauth/token", func(w http.ResponseWriter, r *http.Request) {
		if r.PostFormValue("grant_type")+r.PostFormValue("scope")+r.PostFormValue("password") != "passwordovirt-app-apia&b" {
			http.Error(w, `{"error": "access_denied"}`, http.StatusBadRequest)
			return
		}
		e.sessions, e.calls = e.sessions+1, 0
		fmt.Fprintf(w, `{"access_token": "t%d"}`, e.sessions)
	})
	route := func(pattern string, serve func(r *http.Request, vm, body object) (int, any)) {
		method, rest, _ := strings.Cut(pattern, " ")
		mux.HandleFunc(method+" /ovirt-engine/api"+rest, func(w http.ResponseWriter, r *http.Request) {
			var body object
			_ = json.NewDecoder(r.Body).Decode(&body)
			vm, status, answer := e.vms[r.PathValue("id")], http.StatusNotFound, any(nil)
			if e.calls++; e.calls > 5 || r.Header.Get("Authorization") != fmt.Sprint("Bearer t", e.sessions) || r.Header.Get("Version") != "4" {
				status = http.StatusUnauthorized
			} else if vm != nil || r.PathValue("id") == "" {
				status, answer = serve(r, vm, body)
			}
			w.WriteHeader(status)
			_ = json.NewEncoder(w).Encode(answer)
		})
	}
	route("GET /vms", e.search)
	route("GET /vms/{id}", func(_ *http.Request, vm, _ object) (int, any) { return http.StatusOK, vm })
	route("POST /vms", func(_ *http.Request, _, body object) (int, any) {
		for _, vm := range e.vms {
			if vm["name"] == body["name"] {
				return http.StatusConflict, object{"detail": "The given name is already in use"}
			}
		}
		if fmt.Sprint(body["template"], body["cluster"]) != "map[name:debian] map[name:Default]" {
			return http.StatusBadRequest, nil
		}
		return http.StatusAccepted, e.add(body["name"].(string), "image_locked")
	})
	moves := func(from, to string, then func(vm, body object)) func(*http.Request, object, object) (int, any) {
		return func(_ *http.Request, vm, body object) (int, any) {
			if vm["status"] != from {
				return http.StatusConflict, object{"detail": "The VM is " + vm["status"].(string)}
			}
			vm["status"] = to
			then(vm, body)
			return http.StatusOK, object{"status": "complete"}
		}
	}
	route("POST /vms/{id}/start", moves("down", "up", func(vm, body object) {
		if body["use_cloud_init"] != true || !strings.Contains(fmt.Sprint(body["vm"]), "initialization:map[custom_script:"+cloudtest.UserData) ||
			!strings.Contains(fmt.Sprint(body["vm"]), "\nssh_pwauth: false\n") {
			e.t.Errorf("it starts with %v", body)
		}
		device := func(name, address string) object {
			return object{"name": name, "ips": object{"ip": []object{{"address": address, "version": "v4"}, {"address": "fe80::1", "version": "v6"}}}}
		}
		vm["reported_devices"] = object{"reported_device": []object{device("docker0", "172.17.0.1"), device("eth0", "192.0.2.5")}}
	}))
	route("POST /vms/{id}/stop", moves("up", "down", func(_, _ object) {}))
	route("DELETE /vms/{id}", moves("down", "", func(vm, _ object) { delete(e.vms, vm["id"].(string)) }))
	return mux
}

func (e *engine) add(name, status string) object {
	vm := object{"id": uuid.New().String(), "name": name, "status": status, "memory": "1073741824"}
	e.vms[vm["id"].(string)] = vm
	return vm
}

func (e *engine) search(r *http.Request, _, _ object) (int, any) {
	var found []object
	name, byName := strings.CutPrefix(r.FormValue("search"), "name=")
	for _, id := range slices.Sorted(maps.Keys(e.vms)) {
		if vm := e.vms[id]; !byName || vm["name"] == name {
			if found = append(found, maps.Clone(vm)); vm["status"] == "image_locked" {
				vm["status"] = "down"
			}
		}
	}
	page := 1
	_, _ = fmt.Sscanf(r.FormValue("search"), "sortby name page %d", &page)
	if found = found[min((page-1)*pageSize, len(found)):min(page*pageSize, len(found))]; len(found) == 0 {
		return http.StatusOK, object{}
	}
	return http.StatusOK, object{"vm": found}
}

func TestContract(t *testing.T) {
	e := &engine{t: t, vms: map[string]object{}}
	server := e.Server(e.handler())
	defer server.Close()
	for i := range pageSize + 20 {
		e.add(fmt.Sprint("other-", i), "up")
	}
	peer := cloudtest.Peer{
		Faults: &e.Faults, Spec: v1alpha1.MachineSpec{OVirt: &v1alpha1.OVirtMachine{Template: "debian", Cluster: "Default"}},
		New: func() cloud.Provider {
			p, err := New(Config{URL: server.URL + "/ovirt-engine/api/", Username: "admin@internal", Password: "a&b"})
			cloudtest.Must(t, err)
			return p
		},
		Stop:   func(id string) { e.Between(func() { e.vms[path.Base(id)]["status"] = "not_responding" }) },
		Remove: func(id string) { e.Between(func() { delete(e.vms, path.Base(id)) }) },
		Resources: func() (vms []string) {
			e.Between(func() { vms = slices.Repeat([]string{"vm"}, len(e.vms)-pageSize-20) })
			return vms
		},
	}
	cloudtest.Contract(t, peer)

	instance, err := cloudtest.Ensure(t.Context(), peer.New().(cloud.Maker), cloudtest.Machine(peer.Spec))
	cloudtest.Must(t, err)
	again, err := peer.New().Get(t.Context(), "ovirt:///"+instance.SystemUUID)
	if err != nil || fmt.Sprint(again.Addresses) != "[{InternalIP 192.0.2.5}]" {
		t.Errorf("by the other form of its id: got %+v, %v", again, err)
	}
}
