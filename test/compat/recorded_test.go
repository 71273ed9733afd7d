package compat

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"wherry.dev/wherry/wherrytest"
)

const verdictsFile = "testdata/upstream-verdicts.txt"

// verdicts holds the refusals among the changes of each field: "create Pod/a spec.hostname" has
// "odd:Invalid". A change that is not listed was accepted.
type verdicts map[string][]string

func splitTrial(name string) (field, change string) {
	last := strings.LastIndexByte(name, ' ')
	return name[:last], name[last+1:]
}

func (v verdicts) of(name string) string {
	field, change := splitTrial(name)
	for _, refusal := range v[field] {
		if verdict, ok := strings.CutPrefix(refusal, change+":"); ok {
			return verdict
		}
	}
	return "accepted"
}

func TestVerdictsAreThoseThatUpstreamGave(t *testing.T) {
	text, err := os.ReadFile(verdictsFile)
	if err != nil {
		t.Fatal(err)
	}
	recorded := verdicts{}
	for line := range strings.Lines(string(text)) {
		field, refusals, _ := strings.Cut(line, "\t")
		recorded[field] = strings.Fields(refusals)
	}
	trySeeds(t, func(tried trial) {
		ours := tried.outcomes[0]
		if want := recorded.of(tried.name); ours.verdict() != want && !isListed(tried.name, fmt.Sprint("verdict ", ours.err)) {
			t.Errorf("%s: got %s (%v), but upstream's verdict is %s", tried.name, ours.verdict(), ours.err, want)
		}
	}, connect(wherrytest.Start(t)))
}
