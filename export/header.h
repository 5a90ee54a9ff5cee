/* The C interface of a model that NeonLite has exported. Link the library that was written with this file. */

#ifndef {{ prefix | upper }}_H
#define {{ prefix | upper }}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* These are the same for every model, so one program may include several headers. */
#ifndef NEONLITE_INTERFACE_VERSION
#define NEONLITE_INTERFACE_VERSION {{ version }}

{{ types }}
#elif NEONLITE_INTERFACE_VERSION != {{ version }}
#error "This header and an earlier one are of different versions of NeonLite's interface."
#endif

/* The NEONLITE_INTERFACE_VERSION that the library was written with. */
int32_t {{ prefix }}_interface_version(void);

int {{ prefix }}_create(neonlite_instance **instance);
void {{ prefix }}_destroy(neonlite_instance *instance);

/* Why the instance's last failed call did. With NULL, why an instance could not be created. */
const char *{{ prefix }}_error(const neonlite_instance *instance);

/* The name of the code that was chosen for this CPU, or NULL if none can run here. */
const char *{{ prefix }}_target(void);

/* Signatures, inputs, outputs and frames are numbered from 0. */
int32_t {{ prefix }}_signature_count(void);
int {{ prefix }}_signature(neonlite_instance *instance, int signature, neonlite_signature *description);
int {{ prefix }}_input(neonlite_instance *instance, int signature, int input, neonlite_tensor *description);
int {{ prefix }}_output(neonlite_instance *instance, int signature, int output, neonlite_tensor *description);

/* Whether the library has code for the new shapes is known at the next description of an output, or run. */
int {{ prefix }}_resize(neonlite_instance *instance, int signature, int input, const int32_t *shape, int rank);

/* Reads and writes the buffers where they lie. An input's has exactly its bytes, and an output's at least its bytes.
 * An output may share an input's memory. `threads` counts the caller; 0 is the tuning's number, or else every core.
 */
int {{ prefix }}_run(neonlite_instance *instance, int signature,
    const neonlite_buffer *inputs, int input_count, const neonlite_buffer *outputs, int output_count, int threads);

/* Gives every state and variable its first value again. */
int {{ prefix }}_reset(neonlite_instance *instance);

/* The frames are those that --frame named, in order. A conversion fills a buffer for the input. */
int32_t {{ prefix }}_frame_count(void);
int {{ prefix }}_frame(neonlite_instance *instance, int frame, neonlite_frame *description);
int {{ prefix }}_convert_frame(neonlite_instance *instance, int frame,
    const void *pixels, size_t pixel_bytes, void *input, size_t input_bytes);

#ifdef __cplusplus
}
#endif

#endif
