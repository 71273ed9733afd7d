package machine

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"wherry.dev/wherry/apis/v1alpha1"
	"wherry.dev/wherry/cloud"
	"wherry.dev/wherry/cloud/bootstrap"
	"wherry.dev/wherry/internal/cluster"
	"wherry.dev/wherry/internal/join"
)

// A machine's token and server are kept in a Secret until it has joined. Were they made anew for each try, an
// instance that an earlier try had made could not join.
const tokenKey, serverKey = "token", "server"

func secretOf(m *v1alpha1.Machine) *corev1.Secret {
	return &corev1.Secret{Namespace: metav1.NamespaceSystem, Name: "machine-" + string(m.UID)}
}

// order returns what a provider needs, with a token that is valid.
func (r *Reconciler) order(ctx context.Context, m *v1alpha1.Machine) (cloud.Machine, error) {
	settings := bootstrap.Settings{Name: m.Name, Spec: m.Spec}
	order := cloud.Machine{Name: m.Name, UID: m.UID, Spec: m.Spec, UserData: func(dataDisk ...string) ([]byte, error) {
		settings.DataDisk = dataDisk
		return settings.UserData()
	}}
	if m.Spec.Role == v1alpha1.RoleNewCluster {
		return order, nil
	}
	secret := secretOf(m)
	err := r.Get(ctx, client.ObjectKeyFromObject(secret), secret)
	if apierrors.IsNotFound(err) {
		err = r.createSecret(ctx, m, secret)
	}
	if err != nil {
		return order, err
	}
	settings.Token, settings.Server = string(secret.Data[tokenKey]), string(secret.Data[serverKey])
	token, err := join.ParseToken(settings.Token)
	if err != nil || m.Status.Provisioned != nil {
		return order, err
	}
	// Its time runs only from when the machine exists.
	stored := &v1alpha1.JoinToken{Name: token.ID}
	_, err = controllerutil.CreateOrUpdate(ctx, r.Client, stored, func() error {
		stored.Spec = v1alpha1.JoinTokenSpec{
			SecretHash: token.SecretHash(), Expires: metav1.NewTime(time.Now().Add(r.Join)), SingleUse: true, ControlPlane: m.Spec.Role == v1alpha1.RoleServer,
		}
		return controllerutil.SetOwnerReference(m, stored, r.Scheme())
	})
	return order, err
}

func (r *Reconciler) createSecret(ctx context.Context, m *v1alpha1.Machine, secret *corev1.Secret) error {
	var published corev1.ConfigMap
	if err := r.Get(ctx, client.ObjectKey{Namespace: metav1.NamespaceSystem, Name: cluster.RootCAConfigMap}, &published); err != nil {
		return err
	}
	roots, err := certutil.ParseCertsPEM([]byte(published.Data[corev1.ServiceAccountRootCAKey]))
	if err != nil {
		return err
	}
	server := m.Spec.JoinURL
	if server == "" {
		if server, err = r.anyServer(ctx); err != nil {
			return err
		}
	}
	secret.Data = map[string][]byte{tokenKey: []byte(join.NewToken(roots[0].Raw).Text()), serverKey: []byte(server)}
	return errors.Join(controllerutil.SetOwnerReference(m, secret, r.Scheme()), r.Create(ctx, secret))
}

func (r *Reconciler) anyServer(ctx context.Context) (string, error) {
	var slice discoveryv1.EndpointSlice
	if err := r.Get(ctx, client.ObjectKey{Namespace: metav1.NamespaceDefault, Name: cluster.APIService}, &slice); client.IgnoreNotFound(err) != nil {
		return "", err
	}
	for _, endpoint := range slice.Endpoints {
		if ptr.Deref(endpoint.Conditions.Ready, true) && len(slice.Ports) > 0 {
			return fmt.Sprintf("https://%s:%d", endpoint.Addresses[0], ptr.Deref(slice.Ports[0].Port, 0)), nil
		}
	}
	return "", errors.New("no server has an address that others can reach: set spec.joinURL")
}

// storedToken returns one without a name if the machine has none.
func (r *Reconciler) storedToken(ctx context.Context, m *v1alpha1.Machine) (*v1alpha1.JoinToken, error) {
	secret, stored := secretOf(m), &v1alpha1.JoinToken{}
	if err := r.Get(ctx, client.ObjectKeyFromObject(secret), secret); err != nil {
		return stored, client.IgnoreNotFound(err)
	}
	token, err := join.ParseToken(string(secret.Data[tokenKey]))
	if err != nil {
		return stored, err
	}
	return stored, client.IgnoreNotFound(r.Get(ctx, client.ObjectKey{Name: token.ID}, stored))
}

func (r *Reconciler) revokeToken(ctx context.Context, m *v1alpha1.Machine) error {
	stored, err := r.storedToken(ctx, m)
	if err == nil && stored.Name != "" {
		err = r.Delete(ctx, stored)
	}
	if err == nil {
		err = r.Delete(ctx, secretOf(m))
	}
	return client.IgnoreNotFound(err)
}

// ownNode returns nil unless the Node of the machine's name is the machine's: another must never be drained.
func (r *Reconciler) ownNode(ctx context.Context, m *v1alpha1.Machine) (*corev1.Node, error) {
	node := &corev1.Node{}
	if err := r.Get(ctx, client.ObjectKeyFromObject(m), node); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	if m.Status.ProviderID != "" && node.Spec.ProviderID == m.Status.ProviderID {
		return node, nil
	}
	token, err := r.storedToken(ctx, m)
	if err != nil || token.Status.UsedKey == "" || token.Status.UsedKey != node.Annotations[cluster.NodeKeyAnnotation] {
		return nil, err
	}
	return node, nil
}
