// Package tokensecret fills the Secrets of type kubernetes.io/service-account-token, and deletes them
// when their service account goes.
package tokensecret

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"wherry.dev/wherry/controllers/internal/control"
)

// An IssueFunc makes a token that lasts as long as an account and a Secret both do.
type IssueFunc func(*corev1.ServiceAccount, *corev1.Secret) (string, error)

type reconciler struct {
	m     *control.Manager
	issue IssueFunc
	ca    []byte
}

// Add adds the controller.
func Add(m *control.Manager, issue IssueFunc, ca []byte) {
	secrets := m.MetadataCache(corev1.SchemeGroupVersion.WithKind("Secret"))
	c := control.For(m, "token-secret", secrets, reconciler{m, issue, ca}.reconcile)
	ofAccount := secrets.Index("account", func(secret *metav1.PartialObjectMetadata) []string {
		if account := secret.Annotations[corev1.ServiceAccountNameKey]; account != "" {
			return []string{secret.Namespace + "/" + account}
		}
		return nil
	})
	m.MetadataCache(corev1.SchemeGroupVersion.WithKind("ServiceAccount")).OnEither(func(account *metav1.PartialObjectMetadata) {
		control.EnqueueAll(c, ofAccount(account.Namespace+"/"+account.Name))
	})
}

func (r reconciler) reconcile(ctx context.Context, seen *metav1.PartialObjectMetadata) (time.Duration, error) {
	name := seen.Annotations[corev1.ServiceAccountNameKey]
	if name == "" {
		return 0, nil
	}
	secret, account := &corev1.Secret{}, &corev1.ServiceAccount{}
	if err := r.m.Live.Get(ctx, control.KeyOf(seen), secret); err != nil || secret.Type != corev1.SecretTypeServiceAccountToken {
		return 0, client.IgnoreNotFound(err)
	}
	err := r.m.Live.Get(ctx, control.Key{Namespace: secret.Namespace, Name: name}, account)
	if err != nil && !apierrors.IsNotFound(err) {
		return 0, err
	}
	switch owner := secret.Annotations[corev1.ServiceAccountUIDKey]; {
	case owner != "" && owner != string(account.UID):
		return 0, r.m.Delete(ctx, secret)
	case account.UID == "":
		// The account may come later in the same manifest.
		return 0, nil
	}
	return 0, r.fill(ctx, secret, account)
}

func (r reconciler) fill(ctx context.Context, secret *corev1.Secret, account *corev1.ServiceAccount) error {
	token := string(secret.Data[corev1.ServiceAccountTokenKey])
	if token == "" {
		var err error
		if token, err = r.issue(account, secret); err != nil {
			return err
		}
	}
	return r.m.Change(ctx, secret, func(secret *corev1.Secret) {
		secret.Annotations[corev1.ServiceAccountUIDKey] = string(account.UID)
		if secret.Data == nil {
			secret.Data = map[string][]byte{}
		}
		secret.Data[corev1.ServiceAccountTokenKey] = []byte(token)
		secret.Data[corev1.ServiceAccountRootCAKey] = r.ca
		secret.Data[corev1.ServiceAccountNamespaceKey] = []byte(secret.Namespace)
	})
}
