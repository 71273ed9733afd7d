package gce

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"sync"
	"testing"
)

type schema struct {
	Ref                         string `json:"$ref"`
	Type                        string
	Enum                        []string
	Properties                  map[string]*schema
	Items, AdditionalProperties *schema
}

type description struct {
	Schemas   map[string]*schema
	Resources map[string]struct {
		Methods map[string]struct {
			Path, HTTPMethod  string
			Request, Response *schema
		}
	}
}

var described = sync.OnceValues(func() (d description, err error) {
	text, err := os.ReadFile(*discovery)
	if err == nil {
		err = json.Unmarshal(text, &d)
	}
	return d, err
})

func TestTheFakeIsCheckedAgainstGooglesDescription(t *testing.T) {
	if *discovery == "" {
		t.Skip("the other tests do that if -discovery names compute/v1/compute-api.json of the module google.golang.org/api")
	}
	d, err := described()
	if err != nil || d.check(&schema{Ref: "TargetPool"}, object{"sessionAffinity": "SOMETIMES"}) == nil {
		t.Errorf("a wrong object passes: %v", err)
	}
}

var parameter = regexp.MustCompile(`\{[^}]+\}`)

// conforms checks the request or the response of a call.
func (c *compute) conforms(verb, link, part string, body object) {
	if *discovery == "" {
		return
	}
	d, _ := described()
	for _, name := range []string{"instances", "addresses", "forwardingRules", "targetPools", "firewalls", "zoneOperations", "regionOperations", "globalOperations"} {
		for _, method := range d.Resources[name].Methods {
			if matches, _ := regexp.MatchString("^"+parameter.ReplaceAllString(method.Path, "[^/]+")+"$", link); !matches || method.HTTPMethod != verb {
				continue
			}
			if err := d.check(map[string]*schema{"request": method.Request, "response": method.Response}[part], body); err != nil && body != nil {
				c.t.Errorf("the %s of %s %s: %v", part, verb, link, err)
			}
			return
		}
	}
	c.t.Errorf("there is no method %s %s", verb, link)
}

func (d description) check(s *schema, value any) error {
	if s == nil {
		return fmt.Errorf("%v is not expected", value)
	} else if s.Ref != "" {
		s = d.Schemas[s.Ref]
	}
	kind := "boolean"
	switch value := value.(type) {
	case object:
		kind = "object"
		for key, child := range value {
			if err := d.check(cmp.Or(s.Properties[key], s.AdditionalProperties), child); err != nil {
				return fmt.Errorf("%s: %w", key, err)
			}
		}
	case []any:
		kind = "array"
		for _, child := range value {
			if err := d.check(s.Items, child); err != nil {
				return err
			}
		}
	case string:
		if kind = "string"; s.Enum != nil && !slices.Contains(s.Enum, value) {
			return fmt.Errorf("%q is not one of %v", value, s.Enum)
		}
	case float64:
		kind = "integer"
	}
	if kind != s.Type {
		return fmt.Errorf("%v is no %s", value, s.Type)
	}
	return nil
}
