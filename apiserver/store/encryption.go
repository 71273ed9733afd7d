package store

import (
	"context"
	"crypto/aes"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiserver/pkg/storage/value"
	aestransformer "k8s.io/apiserver/pkg/storage/value/encrypt/aes"
)

// An EncryptionKey protects Secrets in etcd with AES-GCM. Each stored value names its key.
type EncryptionKey struct {
	Name   string `json:"name"`
	Secret []byte `json:"secret"`
}

func newEncryption(keys []EncryptionKey) (value.Transformer, error) {
	if len(keys) == 0 {
		return nil, errors.New("there is no key")
	}
	var transformers []value.PrefixTransformer
	for _, key := range keys {
		block, err := aes.NewCipher(key.Secret)
		if err != nil {
			return nil, fmt.Errorf("key %q: %w", key.Name, err)
		}
		gcm, err := aestransformer.NewGCMTransformer(block)
		if err != nil {
			return nil, fmt.Errorf("key %q: %w", key.Name, err)
		}
		transformers = append(transformers, value.PrefixTransformer{Prefix: []byte("k8s:enc:aesgcm:v1:" + key.Name + ":"), Transformer: gcm})
	}
	return value.NewPrefixTransformers(errors.New("a Secret was encrypted with a key that this server does not have"), transformers...), nil
}

// Reencrypt writes every Secret with the first key and drops the history, after which the other keys
// are of no use. Nothing else may write Secrets with an older key meanwhile.
func (b *Backend) Reencrypt(ctx context.Context) error {
	secrets, err := b.client.Get(ctx, Key(corev1.Resource("secrets"), "")+"/", clientv3.WithPrefix())
	if err != nil {
		return fmt.Errorf("listing Secrets: %w", err)
	}
	for _, kv := range secrets.Kvs {
		key := string(kv.Key)
		plain, stale, err := b.secrets.TransformFromStorage(ctx, kv.Value, value.DefaultContext(key))
		if err != nil {
			return fmt.Errorf("decrypting %s: %w", key, err)
		}
		if !stale {
			continue
		}
		sealed, err := b.secrets.TransformToStorage(ctx, plain, value.DefaultContext(key))
		if err != nil {
			return fmt.Errorf("encrypting %s: %w", key, err)
		}
		unchanged := clientv3.Compare(clientv3.ModRevision(key), "=", kv.ModRevision)
		if _, err := b.client.Txn(ctx).If(unchanged).Then(clientv3.OpPut(key, string(sealed))).Commit(); err != nil {
			return fmt.Errorf("writing %s: %w", key, err)
		}
	}
	revision, err := currentRevision(ctx, b.client)
	if err != nil {
		return err
	}
	return b.compactor.compact(ctx, revision)
}
