package gce

import (
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"k8s.io/client-go/util/keyutil"

	"wherry.dev/wherry/cloud/cloudtest"
)

var discovery = flag.String("discovery", "", "Google's compute-api.json, to check each request and answer against")

type object = map[string]any

const base = "https://compute.example/compute/v1/"

// compute is a fake of one project. It has pages of one item, and operations that are done only at the second wait.
// An ephemeral address is lost with the rule that has it.
type compute struct {
	cloudtest.Faults
	t         *testing.T
	config    Config
	resources map[string]object
	// operations holds what is left of each: waits, and then its error.
	operations map[string][]string
	issued     int
	// failing is a collection in which nothing can be made.
	failing string
}

var serviceAccountKey = sync.OnceValue(func() []byte {
	key, _ := rsa.GenerateKey(rand.Reader, 2048)
	encoded, _ := keyutil.MarshalPrivateKeyToPEM(key)
	return encoded
})

func newCompute(t *testing.T) *compute {
	c := &compute{t: t, resources: map[string]object{}, operations: map[string][]string{}}
	server := c.Server(c)
	t.Cleanup(server.Close)
	c.config = Config{Project: "p", Region: "r1", Endpoint: server.URL, KeyFile: filepath.Join(t.TempDir(), "key.json")}
	key, err := json.Marshal(object{"type": "service_account", "client_email": "dummy@example.com", "private_key": string(serviceAccountKey()), "token_uri": server.URL + "/token"})
	cloudtest.Must(t, err)
	cloudtest.Must(t, os.WriteFile(c.config.KeyFile, key, 0o600))
	return c
}

func (c *compute) provider() *Provider {
	p, err := New(c.t.Context(), c.config)
	cloudtest.Must(c.t, err)
	return p
}

func (c *compute) kinds() (kinds []string) {
	c.Between(func() {
		for link := range c.resources {
			kinds = append(kinds, path.Base(path.Dir(link)))
		}
	})
	return slices.Sorted(slices.Values(kinds))
}

func (c *compute) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var body object
	_ = json.NewDecoder(r.Body).Decode(&body)
	link, status, answer := strings.TrimPrefix(r.URL.Path, "/"), http.StatusUnauthorized, object(nil)
	if link == "token" {
		status, answer = http.StatusOK, object{"access_token": "dummy", "expires_in": 3600}
	} else if r.Header.Get("Authorization") == "Bearer dummy" {
		c.conforms(r.Method, link, "request", body)
		if status, answer = c.serve(r, link, body); status == http.StatusOK {
			c.conforms(r.Method, link, "response", answer)
		}
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(answer)
}

func (c *compute) serve(r *http.Request, link string, body object) (int, object) {
	folder, last := path.Dir(link), path.Base(link)
	switch {
	case !strings.HasPrefix(link, "projects/p/"):
	case strings.Contains(link, "/zones/") && !strings.Contains(link, "/zones/r1-a/"):
		return http.StatusBadRequest, nil
	case last == "wait":
		return http.StatusOK, c.operation(folder)
	case r.Method == http.MethodGet && c.resources[link] != nil:
		return http.StatusOK, c.resources[link]
	case r.Method == http.MethodGet && slices.Contains([]string{"instances", "addresses", "forwardingRules", "targetPools", "firewalls"}, last):
		return http.StatusOK, c.page(link, r.FormValue("pageToken"))
	case strings.HasSuffix(last, "Instance") && c.resources[folder] != nil:
		members, _ := c.resources[folder]["instances"].([]any)
		for _, member := range body["instances"].([]any) {
			whole := any(base + member.(object)["instance"].(string))
			if members = slices.DeleteFunc(members, func(m any) bool { return m == whole }); last == "addInstance" {
				members = append(members, whole)
			}
		}
		c.resources[folder]["instances"] = members
		return c.start(path.Dir(folder), "")
	case r.Method == http.MethodPost && c.resources[path.Join(link, fmt.Sprint(body["name"]))] != nil:
		return http.StatusConflict, nil
	case r.Method == http.MethodPost:
		return c.start(link, c.store(path.Join(link, body["name"].(string)), body))
	case r.Method == http.MethodPut && c.resources[link] != nil:
		return c.start(folder, c.store(link, body))
	case r.Method == http.MethodDelete && c.find("forwardingRules", "target", link):
		return c.start(folder, "RESOURCE_IN_USE_BY_ANOTHER_RESOURCE")
	case r.Method == http.MethodDelete && c.resources[link] != nil:
		delete(c.resources, link)
		return c.start(folder, "")
	}
	return http.StatusNotFound, object{"error": object{"code": 404}}
}

func (c *compute) find(kind, field string, value any) bool {
	for link, resource := range c.resources {
		if path.Base(path.Dir(link)) == kind && resource[field] == value {
			return true
		}
	}
	return false
}

// store returns the code of the operation's error.
func (c *compute) store(link string, resource object) string {
	c.issued++
	fresh := fmt.Sprintf("203.0.%d.%d", c.issued/256, c.issued%256)
	switch kind := path.Base(path.Dir(link)); {
	case kind == c.failing:
		return "QUOTA_EXCEEDED"
	case kind == "addresses" && (!c.find("forwardingRules", "IPAddress", resource["address"]) || c.find("addresses", "address", resource["address"])):
		return "INVALID_FIELD_VALUE"
	case kind == "forwardingRules" && (c.resources[resource["target"].(string)] == nil || (resource["IPAddress"] != nil && !c.find("addresses", "address", resource["IPAddress"]))):
		return "INVALID_FIELD_VALUE"
	case kind == "forwardingRules" && resource["IPAddress"] == nil:
		resource["IPAddress"] = fresh
	case kind == "targetPools":
		members, _ := resource["instances"].([]any)
		for i, member := range members {
			members[i] = base + member.(string)
		}
	case kind == "instances":
		network := resource["networkInterfaces"].([]any)[0].(object)
		network["network"], network["networkIP"] = base+network["network"].(string), fresh
		resource["zone"], resource["status"] = base+path.Dir(path.Dir(link)), "RUNNING"
		if resource["disks"].([]any)[0].(object)["autoDelete"] != true || !strings.Contains(fmt.Sprint(resource["metadata"]), "key:user-data value:"+cloudtest.UserData) {
			c.t.Errorf("the instance would leave its disk, or has no user data: %v", resource)
		}
	}
	c.resources[link] = resource
	return ""
}

func (c *compute) start(collection, failure string) (int, object) {
	link := path.Join(path.Dir(collection), "operations", fmt.Sprint("o", len(c.operations)))
	c.operations[link] = []string{"PENDING", "RUNNING", failure}
	return http.StatusOK, c.operation(link)
}

func (c *compute) operation(link string) object {
	left := c.operations[link]
	if len(left) > 1 {
		c.operations[link] = left[1:]
		return object{"selfLink": base + link, "status": left[0]}
	}
	done := object{"selfLink": base + link, "status": "DONE"}
	if left[0] != "" {
		done["error"] = object{"errors": []any{object{"code": left[0], "message": "refused"}}}
	}
	return done
}

func (c *compute) page(collection, token string) object {
	links := slices.DeleteFunc(slices.Sorted(maps.Keys(c.resources)), func(link string) bool { return path.Base(path.Dir(link)) != path.Base(collection) })
	// The first page is empty, as a page may be.
	n, _ := strconv.Atoi(token)
	page := object{}
	if n < len(links) {
		page["nextPageToken"] = fmt.Sprint(n + 1)
	}
	if n > 0 {
		if page["items"] = []any{c.resources[links[n-1]]}; strings.Contains(collection, "aggregated") {
			page["items"] = object{"zones/r1-a": object{"instances": page["items"]}}
		}
	}
	return page
}
