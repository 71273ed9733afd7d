package join

import (
	"testing"

	"wherry.dev/wherry/internal/pki"
)

func FuzzOnlyWhatTheKeySignedIsItsProof(f *testing.F) {
	_, key, err := pki.NewKey()
	if err != nil {
		f.Fatal(err)
	}
	csr, err := pki.NewRequest("node", key)
	genuine, ok := ParseProof(Proof(csr))
	if err != nil || !ok {
		f.Fatalf("a genuine proof is refused: %v", err)
	}
	for _, seed := range []string{"", proofPrefix, Proof(csr), Proof(csr[:len(csr)/2]), Proof(csr)[1:]} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if request, ok := ParseProof(text); ok && string(request.RawSubjectPublicKeyInfo) == string(genuine.RawSubjectPublicKeyInfo) && request.Subject.CommonName != "node" {
			t.Errorf("it proves the name %q", request.Subject.CommonName)
		}
	})
}
