/* Two first-order lags, for FMI 2 and FMI 3: dx[i]/dt = rate * (gain * (i + 1) - x[i]), from x = 0.
 *
 * Co-simulation takes one explicit Euler step for each communication step. The value references are those
 * of tests/fmu_builder.py. Its macros: FMI_VERSION, and SINGLE_USE for a library that allows one instance.
 */
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { TIME, RATE, GAIN, COUNT, FORCING, MAX_GAIN, FIRST, SECOND, STEPS, STATES, DERIVATIVES, SPARE };

static double values[32];
static int is_instantiated;

static void *instantiate(void) {
    if (is_instantiated) return NULL;
    is_instantiated = 1;
    memset(values, 0, sizeof values);
    values[RATE] = values[GAIN] = 1;
    values[MAX_GAIN] = INFINITY;
    return values;
}

static void free_instance(void) { is_instantiated = SINGLE_USE; }

static void get_derivatives(double *derivatives) {
    double forcing = values[FORCING] * cos(values[FORCING] * values[TIME]);
    for (int i = 0; i < 2; i++) derivatives[i] = values[RATE] * (values[GAIN] * (i + 1) - values[FIRST + i]) + forcing;
}

/* Returns the error message, or NULL. */
static const char *do_step(double time, double step) {
    static char message[80];
    double derivatives[2];
    if (values[GAIN] > values[MAX_GAIN]) {
        sprintf(message, "gain exceeds %g", values[MAX_GAIN]);
        return message;
    }
    values[TIME] = time;
    get_derivatives(derivatives);
    for (int i = 0; i < 2; i++) values[FIRST + i] += step * derivatives[i];
    values[STEPS]++;
    return NULL;
}

#define GET for (size_t i = 0; i < n; i++) value[i] = values[reference[i]]; return 0;
#define SET for (size_t i = 0; i < n; i++) values[reference[i]] = value[i]; return 0;

#if FMI_VERSION == 2
#include "fmi2Functions.h"

static fmi2CallbackLogger logger;

fmi2Component fmi2Instantiate(fmi2String name, fmi2Type type, fmi2String guid, fmi2String resources,
                              const fmi2CallbackFunctions *callbacks, fmi2Boolean visible, fmi2Boolean logging) {
    logger = callbacks->logger;
    return instantiate();
}
void fmi2FreeInstance(fmi2Component c) { free_instance(); }
fmi2Status fmi2GetReal(fmi2Component c, const unsigned reference[], size_t n, double value[]) { GET }
fmi2Status fmi2SetReal(fmi2Component c, const unsigned reference[], size_t n, const double value[]) { SET }
fmi2Status fmi2GetInteger(fmi2Component c, const unsigned reference[], size_t n, int value[]) { GET }
fmi2Status fmi2SetInteger(fmi2Component c, const unsigned reference[], size_t n, const int value[]) { SET }
fmi2Status fmi2SetTime(fmi2Component c, double time) { values[TIME] = time; return 0; }
fmi2Status fmi2GetDerivatives(fmi2Component c, double x[], size_t n) { get_derivatives(x); return 0; }
fmi2Status fmi2GetContinuousStates(fmi2Component c, double x[], size_t n) { memcpy(x, values + FIRST, 16); return 0; }
fmi2Status fmi2SetContinuousStates(fmi2Component c, const double x[], size_t n) { memcpy(values + FIRST, x, 16); return 0; }
fmi2Status fmi2GetNominalsOfContinuousStates(fmi2Component c, double x[], size_t n) { x[0] = x[1] = 1; return 0; }
fmi2Status fmi2DoStep(fmi2Component c, double time, double step, fmi2Boolean is_final) {
    const char *message = do_step(time, step);
    if (message) logger(NULL, "lag", fmi2Error, "logStatusError", "%s", message);
    return message ? fmi2Error : fmi2OK;
}

#else
#include "fmi3Functions.h"

static fmi3LogMessageCallback logger;

fmi3Instance fmi3InstantiateModelExchange(fmi3String name, fmi3String token, fmi3String resources, bool visible,
                                          bool logging, void *environment, fmi3LogMessageCallback log) {
    return instantiate();
}
fmi3Instance fmi3InstantiateCoSimulation(fmi3String name, fmi3String token, fmi3String resources, bool visible,
                                         bool logging, bool events, bool early, const uint32_t required[], size_t n,
                                         void *environment, fmi3LogMessageCallback log,
                                         fmi3IntermediateUpdateCallback update) {
    logger = log;
    return instantiate();
}
void fmi3FreeInstance(fmi3Instance c) { free_instance(); }
fmi3Status fmi3GetFloat64(fmi3Instance c, const uint32_t reference[], size_t n, double value[], size_t size) {
    for (size_t i = 0; i < n; i++) {
        if (reference[i] == STATES) *value++ = values[FIRST];
        *value++ = values[reference[i] == STATES ? SECOND : reference[i]];
    }
    return 0;
}
fmi3Status fmi3SetFloat64(fmi3Instance c, const uint32_t reference[], size_t n, const double value[], size_t size) { SET }
fmi3Status fmi3GetInt32(fmi3Instance c, const uint32_t reference[], size_t n, int32_t value[], size_t size) { GET }
fmi3Status fmi3GetUInt8(fmi3Instance c, const uint32_t reference[], size_t n, uint8_t value[], size_t size) { GET }
fmi3Status fmi3SetUInt8(fmi3Instance c, const uint32_t reference[], size_t n, const uint8_t value[], size_t size) { SET }
fmi3Status fmi3SetTime(fmi3Instance c, double time) { values[TIME] = time; return 0; }
fmi3Status fmi3GetContinuousStateDerivatives(fmi3Instance c, double x[], size_t n) { get_derivatives(x); return 0; }
fmi3Status fmi3GetContinuousStates(fmi3Instance c, double x[], size_t n) { memcpy(x, values + FIRST, 16); return 0; }
fmi3Status fmi3SetContinuousStates(fmi3Instance c, const double x[], size_t n) { memcpy(values + FIRST, x, 16); return 0; }
fmi3Status fmi3GetNominalsOfContinuousStates(fmi3Instance c, double x[], size_t n) { x[0] = x[1] = 1; return 0; }
fmi3Status fmi3DoStep(fmi3Instance c, double time, double step, bool is_final, bool *has_event, bool *terminates,
                      bool *returns_early, double *last_time) {
    const char *message = do_step(time, step);
    if (message) logger(NULL, fmi3Error, "logStatusError", message);
    return message ? fmi3Error : fmi3OK;
}
#endif
