/* Runs a compiled sketch on simavr's ATmega328P. Its serial port is standard input and output, and an
 * MCP4921 on its SPI feeds A0 through an inverter, which works only while pin 7 is high. */
#include <poll.h>
#include <simavr/avr_adc.h>
#include <simavr/avr_ioport.h>
#include <simavr/avr_spi.h>
#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <simavr/sim_elf.h>
#include <unistd.h>

static avr_t *avr;
static int port, uart_full, enabled;
static uint16_t shifted, dac;

static avr_irq_t *get_irq(uint32_t peripheral, int index) { return avr_io_getirq(avr, peripheral, index); }

static void update(void) {
  int millivolts = (dac & 0xF000) == 0x3000 ? (dac & 0xFFF) * 5000 / 4095 : 0;
  avr_raise_irq(get_irq(AVR_IOCTL_ADC_GETIRQ, ADC_IRQ_ADC0), enabled ? 5000 - millivolts : 100);
}

static void on_spi(avr_irq_t *irq, uint32_t byte, void *unused) { shifted = shifted << 8 | byte; }
static void on_select(avr_irq_t *irq, uint32_t high, void *unused) { dac = high ? shifted : dac, update(); }
static void on_enable(avr_irq_t *irq, uint32_t high, void *unused) { enabled = high, update(); }
static void on_ready(avr_irq_t *irq, uint32_t value, void *unused) { uart_full = 0; }
static void on_full(avr_irq_t *irq, uint32_t value, void *unused) { uart_full = 1; }

static void on_uart(avr_irq_t *irq, uint32_t value, void *unused) {
  uint8_t byte = value;
  if (write(port, &byte, 1) != 1) _exit(0);
}

int main(int count, char **arguments) {
  static elf_firmware_t firmware;
  uint32_t flags = 0, uart = AVR_IOCTL_UART_GETIRQ('0');
  port = dup(1);
  dup2(2, 1); /* simavr prints its own messages */
  if (count != 2 || elf_read_firmware(arguments[1], &firmware)) return 1;
  avr = avr_make_mcu_by_name("atmega328p");
  avr_init(avr);
  avr_load_firmware(avr, &firmware);
  avr->frequency = 16000000;
  avr->vcc = avr->avcc = avr->aref = 5000;
  avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &flags);
  avr_irq_register_notify(get_irq(uart, UART_IRQ_OUTPUT), on_uart, NULL);
  avr_irq_register_notify(get_irq(uart, UART_IRQ_OUT_XON), on_ready, NULL);
  avr_irq_register_notify(get_irq(uart, UART_IRQ_OUT_XOFF), on_full, NULL);
  avr_irq_register_notify(get_irq(AVR_IOCTL_SPI_GETIRQ(0), SPI_IRQ_OUTPUT), on_spi, NULL);
  avr_irq_register_notify(get_irq(AVR_IOCTL_IOPORT_GETIRQ('B'), 2), on_select, NULL);
  avr_irq_register_notify(get_irq(AVR_IOCTL_IOPORT_GETIRQ('D'), 7), on_enable, NULL);
  update();
  for (;;) {
    struct pollfd input = {0, POLLIN, 0};
    uint8_t byte;
    for (int instruction = 0; instruction < 500; ++instruction) {
      if (avr_run(avr) == cpu_Crashed) return 1;
    }
    if (uart_full || poll(&input, 1, 0) <= 0) continue;
    if (read(0, &byte, 1) != 1) return 0;
    avr_raise_irq(get_irq(uart, UART_IRQ_INPUT), byte);
  }
}
