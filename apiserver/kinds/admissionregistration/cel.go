package admissionregistration

import (
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	plugincel "k8s.io/apiserver/pkg/admission/plugin/cel"
	"k8s.io/apiserver/pkg/admission/plugin/policy/validating"
	"k8s.io/apiserver/pkg/admission/plugin/webhook/matchconditions"
	"k8s.io/apiserver/pkg/cel/environment"

	"wherry.dev/wherry/apiserver/check"
)

// compiler checks the CEL expressions of one object by compiling them as admission will.
type compiler struct {
	// cel is nil if it could not be made, which has then been reported.
	cel          *plugincel.CompositedCompiler
	declarations plugincel.OptionalVariableDeclarations
}

func newCompiler(f check.Field, declarations plugincel.OptionalVariableDeclarations) compiler {
	cel, err := plugincel.NewCompositedCompiler(environment.MustBaseEnvSet(environment.DefaultCompatibilityVersion()))
	if err != nil {
		f.Add(field.InternalError(f.Path(), err))
	}
	return compiler{cel: cel, declarations: declarations}
}

func (c compiler) usable(f check.Field, expression string) bool {
	return f.Require(strings.TrimSpace(expression) != "") && c.cel != nil
}

func report(f check.Field, expression string, result plugincel.CompilationResult) {
	if result.Error != nil {
		f.Invalid(expression, result.Error.Detail)
	}
}

func (c compiler) compile(f check.Field, expression plugincel.ExpressionAccessor) {
	if text := expression.GetExpression(); c.usable(f, text) {
		report(f, text, c.cel.CompileCELExpression(expression, c.declarations, environment.NewExpressions))
	}
}

// variable compiles a variable, which the expressions after it can then use.
func (c compiler) variable(f check.Field, v *admissionv1.Variable) {
	f.At("name").Required(v.Name, content.IsCIdentifier)
	if f = f.At("expression"); c.usable(f, v.Expression) {
		report(f, v.Expression, c.cel.CompileAndStoreVariable(&validating.Variable{Name: v.Name, Expression: v.Expression}, c.declarations, environment.NewExpressions))
	}
}

func (c compiler) conditions(f check.Field, conditions []admissionv1.MatchCondition) {
	if f = f.At("matchConditions"); !f.MaxItems(len(conditions), 64) {
		return
	}
	names := sets.New[string]()
	f.Each(conditions, func(f check.Field, condition *admissionv1.MatchCondition) {
		f.At("name").Required(condition.Name, check.LabelKey)
		f.At("name").Unique(names, condition.Name)
		c.compile(f.At("expression"), (*matchconditions.MatchCondition)(condition))
	})
}
